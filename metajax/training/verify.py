"""Are these two examples of one class? A learned similarity, and a threshold for it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.batches import real_rows
from metajax.core.errors import InputError, require_at_least
from metajax.core.learner import Learner
from metajax.core.sources import Tasks, as_source
from metajax.core.types import Batch, Tree
from metajax.methods.metric.metric_based import MetricLearner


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
    if not (isinstance(learner, MetricLearner) and learner.is_plain):
        raise InputError("This learner does not compare plain embeddings. Pass a metric learner as it was made.")
    head = learner.head_alone()

    def embed(x: Tree) -> Array:
        return learner.embed(params, x, state)

    def compare(z: Array, other: Array) -> Array:
        return head.predict(head.adapt(params, Batch(z[None], jnp.ones((1, 1))), key), other[None])[0, 0]

    @jax.jit
    def pairs(source: Tree, key: Array) -> tuple[Array, Array, Array]:
        support, query, _ = source.sample(key)
        each_with_each = jax.vmap(jax.vmap(compare, (None, 0)), (0, None))
        real = real_rows(support)[:, None] & real_rows(query)
        return each_with_each(embed(support.x), embed(query.x)), support.y[:, None] == query.y, real

    source = as_source(validation)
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
