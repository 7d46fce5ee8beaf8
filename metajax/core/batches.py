"""Pixels, padding and mini-batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Batch, Episode, Tree


def as_inputs(x: Any) -> Any:
    """`uint8` pixels as floats from 0 to 1; anything else as it is."""
    return x.astype(np.float32) * np.float32(1 / 255) if x.dtype == np.uint8 else x


def size(batch: Batch) -> int:
    """The number of examples, padding included."""
    lengths = {
        f"{field}{jax.tree_util.keystr(path)}": jnp.shape(leaf)[:1]
        for field, part in batch._asdict().items()
        for path, leaf in jax.tree.leaves_with_path(part)
    }
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise InputError(f"A batch needs one row per example in each part, but their lengths are {lengths}.")
    return next(iter(lengths.values()))[0]


def real_rows(batch: Batch) -> Array:
    """`bool[n]`: the mask, or all True for a batch that has none."""
    return jnp.ones(size(batch), bool) if batch.mask is None else batch.mask


def zero_padding(rows: Tree, mask: Array | None) -> Tree:
    """Whatever fills the padding, even NaN, must reach no value and no gradient."""
    if mask is None:
        return rows
    return jax.tree.map(lambda a: jnp.where(as_column(mask, jnp.ndim(a)), a, jnp.zeros_like(a)), rows)


def as_column(mask: Array, ndim: int) -> Array:
    """A mask over examples, shaped to broadcast against an array of `ndim` axes."""
    return jnp.asarray(mask, bool).reshape(-1, *(1,) * (ndim - 1))


def checked(batch: Batch) -> Batch:
    """The batch with its lengths checked and its padding zeroed."""
    if size(batch) == 0:
        raise InputError("A support or query set is empty.")
    x, y = zero_padding((batch.x, batch.y), batch.mask)
    return Batch(x, y, None if batch.mask is None else jnp.asarray(batch.mask, bool))


def checked_episode(episode: Episode) -> Episode:
    """`checked` on both halves, whose examples must be alike."""
    support, query = checked(episode.support), checked(episode.query)
    shapes = [jax.tree.map(lambda a: jnp.shape(a)[1:], batch.x) for batch in (support, query)]
    if shapes[0] != shapes[1]:
        raise InputError(f"Support examples have shape {shapes[0]}, but queries have shape {shapes[1]}.")
    return episode._replace(support=support, query=query)


def concatenated(*parts: Batch) -> Batch:
    """The inputs of several batches as one, without labels."""
    x = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(part.x for part in parts))
    if all(part.mask is None for part in parts):
        return Batch(x, None)
    return Batch(x, None, jnp.concatenate([real_rows(part) for part in parts]))


def masked_mean(values: Array, mask: Array | None) -> Array:
    """The mean of one value per example, over the real examples."""
    if mask is None:
        return values.mean()
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def minibatch(batch: Batch, step: Array, batch_size: int, key: Array) -> Batch:
    """Mini-batch number `step` of a walk through the batch, which is reshuffled each time it is used up."""
    rows = size(batch)
    real = real_rows(batch)
    count = jnp.maximum(real.sum(), 1)

    def shuffled(epoch: Array) -> Array:
        # Drawn by rank among the real examples, so that padding does not change the order.
        draws = jax.random.uniform(jax.random.fold_in(key, epoch), (rows,))[jnp.cumsum(real) - 1]
        return jnp.argsort(jnp.where(real, draws, jnp.inf))

    epoch, offset = jnp.divmod(step * jnp.minimum(batch_size, count) + jnp.arange(batch_size), count)
    chosen = jnp.where(epoch == epoch[0], shuffled(epoch[0])[offset], shuffled(epoch[0] + 1)[offset])
    x, y = jax.tree.map(lambda a: jnp.asarray(a)[chosen], (batch.x, batch.y))
    return Batch(x, y, None if batch.mask is None else jnp.arange(batch_size) < count)
