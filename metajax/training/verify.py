"""Are these two examples of one class? A learned similarity, and a threshold for it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.batches import real_rows
from metajax.core.errors import InputError, require_at_least
from metajax.core.sources import as_pytree
from metajax.core.types import Batch, Learner, Tasks, Tree


class Verifier(NamedTuple):
    """`accuracy` is on the pairs that chose the `threshold`, with same and different pairs counting equally."""

    similarity: Callable[[Tree, Tree], Array]  # (x[n, ...], other[n, ...]) -> float[n], row by row
    threshold: float
    accuracy: float

    def same(self, x: Tree, other: Tree) -> Array:
        return self.similarity(x, other) > self.threshold


def verifier(
    learner: Learner,
    params: Tree,
    validation: Tasks,
    episodes: int = 200,
    key: Array | None = None,
    *,
    state: Tree = None,
) -> Verifier:
    """The similarity of a Siamese or Prototypical learner, with the threshold that is best on `validation`."""
    require_at_least(1, episodes=episodes)
    key = jax.random.key(0) if key is None else key
    if learner.shortcut and not learner.shortcut.holds_for(learner):
        raise InputError("This learner no longer compares plain embeddings. Pass the metric learner that it wraps.")

    def embed(x: Tree) -> Array:
        z = learner.embed and learner.embed(params, x, state)
        if z is None:
            raise InputError(
                "A pair has no support set to adapt or normalise with. Train a metric learner with "
                'norm="running", or without batch norm, and pass state=run.state.'
            )
        return z

    def compare(z: Array, other: Array) -> Array:
        assert learner.shortcut
        head, head_params, _ = learner.shortcut
        fitted = head.adapt(head_params(params), Batch(z[None], jnp.ones((1, 1))), key)
        return head.predict(fitted, other[None])[0, 0]

    @jax.jit
    def pairs(source: Tree, key: Array) -> tuple[Array, Array, Array]:
        support, query, _ = source.sample(key)
        each_with_each = jax.vmap(jax.vmap(compare, (None, 0)), (0, None))
        real = real_rows(support)[:, None] & real_rows(query)
        return each_with_each(embed(support.x), embed(query.x)), support.y[:, None] == query.y, real

    source = as_pytree(validation)
    scores, same, real = map(np.stack, zip(*(pairs(source, k) for k in jax.random.split(key, episodes)), strict=True))
    similarity = jax.jit(lambda x, other: jax.vmap(compare)(embed(x), embed(other)))
    return Verifier(similarity, *_best_threshold(scores[real], same[real]))


def _best_threshold(scores: np.ndarray, same: np.ndarray) -> tuple[float, float]:
    levels = np.unique(scores)
    if len(levels) < 2 or not np.isfinite(levels).all() or same.all():
        raise InputError(
            "No threshold can be chosen: every pair is equally similar, is not finite, or is of one class. "
            "The embedding may have collapsed, or the learner's scores are not a similarity of pairs."
        )
    cuts = (levels[:-1].astype(float) + levels[1:]) / 2
    below = [np.searchsorted(np.sort(scores[kind]), cuts) / kind.sum() for kind in (same, ~same)]
    accuracy = (1 - below[0] + below[1]) / 2
    return float(cuts[accuracy.argmax()]), float(accuracy.max())
