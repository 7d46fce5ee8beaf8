"""Prototypical Networks (Snell, Swersky and Zemel 2017).

cₖ = the mean embedding of class k,  and its logit is −‖f(x) − cₖ‖².
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from metajax.methods.metric.embedding_method import BY_DISTANCE, EmbeddingMethod, embedding
from metajax.methods.metric.heads import Head, exact_product, squared_distances
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.recipe import Task


def prototypes(z: Array, labels: Array) -> Array:
    """`[ways, width]`: means weighted by the labels. An absent class gets zeros."""
    weight = labels.sum(0)[:, None]
    return exact_product(labels.T, z) / jnp.where(weight == 0, 1, weight)


def protonet(model: Any, **options: Any) -> MetricLearner:
    """Classify by the nearest class mean. `options` go to `metric_based`."""
    head = Head(
        fit=lambda _, z, labels: prototypes(z, labels),
        logits=lambda _, centres, queries: -squared_distances(queries, centres),
        transductive=False,
    )
    return metric_based(model, head, **options)


class Protonet(EmbeddingMethod, frozen=True):
    """Classify by the nearest class mean."""

    name = "protonet"
    title = "Prototypical Networks"
    defaults = BY_DISTANCE

    tempered: bool = False

    def learner(self, task: Task) -> MetricLearner:
        return protonet(embedding(task, self.tempered), norm=self.norm)
