"""Where a transform is used: on the episodes of a task source, or on a learner's support set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import batches
from metajax.core.errors import InputError, require_at_least
from metajax.core.learner import Learner
from metajax.core.sources import STATIC, Tasks, Wrapper, as_source, pytree
from metajax.core.types import Batch, Episode, Tree

Transform = Callable[[Array, Array], Array]  # (key, one example) -> another of its class, shape and type
MOST_COPIES = 4_096


def variants(transform: Transform, key: Array, x: Array, copies: int, mask: Array | None = None) -> Array:
    """`[copies, n, ...]`: separate draws from each of the examples `x`. Padding does not change their keys."""
    _check_copies(copies)
    x = jnp.asarray(batches.as_inputs(x))
    ranks = jnp.arange(len(x)) if mask is None else jnp.cumsum(mask) - 1

    def of_example(rank: Array, example: Array) -> Array:
        return jax.vmap(transform, (0, None))(jax.random.split(jax.random.fold_in(key, rank), copies), example)

    drawn = jax.vmap(of_example, out_axes=1)(ranks, x)
    if drawn.shape[1:] != x.shape:
        raise InputError(f"A transform must keep an example's shape, {x.shape[1:]}, but gave {drawn.shape[2:]}.")
    return drawn


def enlarged(learner: Learner, transform: Transform, copies: int = 8) -> Learner:
    """The learner, with `copies` variants of each support example beside it, in `adapt` and in `loss`.

    Its parameters and state are the plain learner's, so it can wrap one that is already trained.
    """
    _check_copies(copies)
    if learner.test:
        raise InputError("This learner scores itself without `adapt`, so it has no support set to enlarge.")

    def enlarge(support: Batch, key: Array) -> Batch:
        x, y, mask = support = batches.checked(support)
        x = batches.as_inputs(x)
        more = variants(transform, jax.random.fold_in(key, 1), x, copies, batches.row_mask(support))
        y, mask = jax.tree.map(lambda a: jnp.concatenate([jnp.asarray(a)] * (1 + copies)), (y, mask))
        return support._replace(x=jnp.concatenate([x, *more]), y=y, mask=mask)

    def adapt(params: Tree, support: Batch, key: Array, **state: Tree) -> Tree:
        return learner.adapt(params, enlarge(support, key), key, **state)

    def loss(params: Tree, episode: Episode, key: Array, **state: Tree) -> Any:
        query = episode.query._replace(x=batches.as_inputs(episode.query.x))
        return learner.loss(params, Episode(enlarge(episode.support, key), query, episode.classes), key, **state)

    return learner._replace(adapt=adapt, loss=loss)


def tasks(source: Tasks, transform: Transform) -> Tasks:
    """The source's own episodes, key for key, with each support and query example transformed afresh."""
    return _Augmented(as_source(source), transform)


@pytree
@dataclass(frozen=True, eq=False)
class _Augmented(Wrapper):
    change: Transform = field(metadata=STATIC)

    fingerprint = property(lambda self: f"{self.source.fingerprint}, augmented")

    def transform(self, episode: Episode, key: Array) -> Episode:
        def changed(batch: Batch, side: int) -> Batch:
            # Far from the few keys that the source itself splits off.
            side_key = jax.random.fold_in(key, 2**31 - side)
            return batch._replace(x=variants(self.change, side_key, batch.x, 1, batches.row_mask(batch))[0])

        return episode._replace(support=changed(episode.support, 1), query=changed(episode.query, 2))


def _check_copies(copies: int) -> None:
    require_at_least(1, copies=copies)
    if copies > MOST_COPIES:
        raise InputError(f"copies must be at most {MOST_COPIES}, not {copies}.")
