"""Pixels, padding and mini-batches."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError, checking
from metajax.core.types import Batch, Episode, Tree


def as_inputs(x: Any) -> Any:
    """`uint8` pixels as floats from 0 to 1; anything else as it is."""
    return x.astype(np.float32) * np.float32(1 / 255) if x.dtype == np.uint8 else x


def size(batch: Batch) -> int:
    """The number of examples, padding included."""
    return leading_size(batch, "A batch needs one row per example in each part.")


def leading_size(tree: Tree, expectation: str) -> int:
    """The length of the leading axis that all the arrays share."""
    arrays = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), bool), tree)
    first = next(iter(jax.tree.leaves(arrays)), None)
    if first is None or not first.ndim:
        raise InputError(f"{expectation} Its shapes are {jax.tree.map(jnp.shape, tree)}.")
    with checking(expectation):
        chex.assert_tree_shape_prefix(arrays, first.shape[:1])
    return first.shape[0]


def row_mask(batch: Batch) -> Array | None:
    """`bool[n]`: the rows that hold anything real. None if the batch has no mask."""
    return None if batch.mask is None else jnp.asarray(batch.mask, bool).reshape(len(batch.mask), -1).any(1)


def real_rows(batch: Batch) -> Array:
    """`row_mask`, or all True for a batch that has none."""
    rows = row_mask(batch)
    return jnp.ones(size(batch), bool) if rows is None else rows


def zero_padding(rows: Tree, mask: Array | None) -> Tree:
    """Zeros wherever the mask is False."""
    if mask is None:
        return rows
    return jax.tree.map(lambda a: jnp.where(as_column(mask, jnp.ndim(a)), a, jnp.zeros_like(a)), rows)


def fill_padding(rows: Tree, mask: Array | None) -> Tree:
    """Padding may hold NaN, and a model or a loss may divide by zeros. A copy of a real entry is harmless."""
    if mask is None:
        return rows
    first = jnp.unravel_index(jnp.argmax(mask), jnp.shape(mask))
    return jax.tree.map(
        lambda a: jnp.where(as_column(mask, jnp.ndim(a)), a, zero_padding(jnp.asarray(a)[first], mask[first])), rows
    )


def as_column(mask: Array, ndim: int) -> Array:
    """A mask over leading axes, shaped to broadcast against an array of `ndim` axes."""
    return jnp.asarray(mask, bool).reshape(jnp.shape(mask) + (1,) * (ndim - jnp.ndim(mask)))


def checked(batch: Batch) -> Batch:
    """The batch with its shapes checked and its padding made harmless."""
    if not isinstance(batch, Batch):
        raise InputError(f"A support or query set is a metajax.Batch(x, y), not a {type(batch).__name__}.")
    if size(batch) == 0:
        raise InputError("A support or query set is empty.")
    if batch.mask is None:
        return batch
    mask, rows = jnp.asarray(batch.mask, bool), row_mask(batch)
    with checking("A mask has a flag for each row, or for each token or pixel of the labels."):
        for labels in jax.tree.leaves(batch.y):
            chex.assert_shape(labels, (*mask.shape, ...))
    return batch._replace(x=fill_padding(batch.x, rows), y=fill_padding(batch.y, mask), mask=mask)


def checked_episode(episode: Episode) -> Episode:
    """`checked` on both halves, whose examples must be alike. Both carry the episode's `ways`."""
    if not isinstance(episode, Episode):
        raise InputError(
            "This learner takes a metajax.Episode(support=Batch(x, y), query=Batch(x, y)), "
            f"not a {type(episode).__name__}."
        )
    support, query = checked(episode.support), checked(episode.query)
    shapes = [jax.tree.map(lambda a: jnp.shape(a)[1:], batch.x) for batch in (support, query)]
    if shapes[0] != shapes[1]:
        raise InputError(f"Support examples have shape {shapes[0]}, but queries have shape {shapes[1]}.")
    ways = support.ways or query.ways
    if episode.classes is not None:
        with checking("An episode's classes are one id for each way. Is this a batch of several episodes?"):
            chex.assert_shape(jnp.asarray(episode.classes), (ways,))
        ways = len(episode.classes)
    return Episode(Batch(*support, ways=ways), Batch(*query, ways=ways), episode.classes)


def concatenated(*parts: Batch) -> Batch:
    """The inputs of several batches as one, without labels."""
    x = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(part.x for part in parts))
    if all(part.mask is None for part in parts):
        return Batch(x, None)
    return Batch(x, None, jnp.concatenate([real_rows(part) for part in parts]))


def masked_mean(values: Array, mask: Array | None) -> Array:
    """The mean of the values that a mask over their leading axes keeps."""
    if mask is None:
        return values.mean()
    kept = jnp.broadcast_to(as_column(mask, values.ndim), values.shape)
    return jnp.where(kept, values, 0).sum() / jnp.maximum(kept.sum(), 1)


def minibatch(batch: Batch, step: Array, batch_size: int, key: Array) -> Batch:
    """Mini-batch number `step` of a walk through the batch, which is reshuffled each time it is used up."""
    if not isinstance(batch, Batch):  # any tree of arrays with a row for each example
        return minibatch(Batch(batch, None), step, batch_size, key).x
    rows = size(batch)
    real = real_rows(batch)
    count = jnp.maximum(real.sum(), 1)

    def shuffled(epoch: Array) -> Array:
        # Drawn by rank among the real examples, so that padding does not change the order.
        draws = jax.random.uniform(jax.random.fold_in(key, epoch), (rows,))[jnp.cumsum(real) - 1]
        return jnp.argsort(jnp.where(real, draws, jnp.inf))

    epoch, offset = jnp.divmod(step * jnp.minimum(batch_size, count) + jnp.arange(batch_size), count)
    chosen = jnp.where(epoch == epoch[0], shuffled(epoch[0])[offset], shuffled(epoch[0] + 1)[offset])
    batch = jax.tree.map(lambda a: jnp.asarray(a)[chosen], batch)
    return batch._replace(mask=zero_padding(batch.mask, jnp.arange(batch_size) < count))
