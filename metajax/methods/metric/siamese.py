"""Siamese networks: a similarity of pairs, and classification by the most similar support example.

verification (Koch et al. 2015):     P(same) = σ(b − Σⱼ αⱼ·|zⱼ − z′ⱼ|), by binary cross-entropy
contrastive (Hadsell et al. 2006):   d² for a pair of one class, and max(0, margin − d)² for any other
triplet (Schroff et al. 2015):       max(0, d²(a, p) − d²(a, n) + margin), with semi-hard negatives

The last two measure distances d between unit-length embeddings. Every pair in an episode is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import losses
from metajax.core.batches import masked_mean
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.methods.metric.embedding_method import DEFAULTS, EmbeddingMethod
from metajax.methods.metric.heads import Head, unit
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.recipe import Task, by_kind

PairLoss = Literal["verification", "contrastive", "triplet"]


def siamese(
    model: Any,
    loss: PairLoss = "verification",
    margin: float | None = None,
    **options: Any,
) -> MetricLearner:
    """`margin` defaults to 1 (contrastive) or 0.2 (triplet). `options` go to `metric_based`.

    `metajax.verifier` gives the learned similarity, and a threshold for it.
    """
    pair_losses: dict[str, Callable[[Array, Array, Array], Array]] = {
        "verification": _binary_cross_entropy,
        "contrastive": partial(_contrastive, margin=1.0 if margin is None else margin),
        "triplet": partial(_semi_hard_triplets, margin=0.2 if margin is None else margin),
    }
    if loss not in pair_losses:
        raise InputError(f"loss must be one of {', '.join(pair_losses)}, not {loss!r}.")

    def init(key: Array, width: int) -> Tree:
        return {"alpha": jnp.full(width, 16 / width), "bias": jnp.array(6.0)} if loss == "verification" else {}

    def similarity(params: Tree, a: Array, b: Array) -> Array:
        if loss == "verification":
            return params["bias"] - jnp.abs(a[:, None] - b) @ params["alpha"]
        return 2 * unit(a) @ unit(b).T - 2  # −d²

    def logits(params: Tree, summary: Tree, queries: Array) -> Array:
        z, labels = summary
        share = jnp.where(labels > 0, jnp.log(jnp.maximum(labels, 1e-30)), losses.ABSENT)
        return (similarity(params, queries, z)[:, :, None] + share).max(1)

    def episode_loss(params: Tree, z: Array, labels: Array) -> Array:
        real, classes = (labels != 0).any(1), labels.argmax(1)
        pairs, same = real[:, None] & real & ~jnp.eye(len(z), dtype=bool), classes[:, None] == classes
        return pair_losses[loss](similarity(params, z, z), pairs & same, pairs & ~same)

    return metric_based(
        model, Head(lambda _, z, labels: (z, labels), logits, init, episode_loss, transductive=False), **options
    )


def _balanced(if_same: Array, if_different: Array, same: Array, different: Array) -> Array:
    return (masked_mean(if_same, same) + masked_mean(if_different, different)) / 2


def _binary_cross_entropy(logit: Array, same: Array, different: Array) -> Array:
    return _balanced(jax.nn.softplus(-logit), jax.nn.softplus(logit), same, different)


def _contrastive(similarity: Array, same: Array, different: Array, margin: float) -> Array:
    distance = jnp.sqrt(jnp.maximum(-similarity, 1e-6))
    return _balanced(-similarity, jnp.square(jax.nn.relu(margin - distance)), same, different)


def _semi_hard_triplets(similarity: Array, same: Array, different: Array, margin: float) -> Array:
    """Each anchor and positive take the nearest negative that is farther than the positive."""
    negatives = jnp.sort(jnp.where(different, -similarity, jnp.inf), axis=1)
    beyond = jax.vmap(partial(jnp.searchsorted, side="right"))(negatives, -similarity)
    count = different.sum(1, keepdims=True)
    # If none is farther, the farthest is the nearest thing to semi-hard.
    chosen = jnp.take_along_axis(negatives, jnp.clip(beyond, 0, jnp.maximum(count - 1, 0)), axis=1)
    return masked_mean(jax.nn.relu(-similarity - chosen + margin), same & (count > 0))


class Siamese(EmbeddingMethod, frozen=True):
    """Learn whether two examples are of one class."""

    name = "siamese"
    title = "Siamese Networks"
    defaults = by_kind(DEFAULTS, characters={"steps": 1_000})

    loss: PairLoss = "verification"

    def learner(self, task: Task) -> MetricLearner:
        return siamese(task.network(None), self.loss, norm=self.norm)
