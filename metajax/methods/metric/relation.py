"""Relation Networks (Sung, Yang, Zhang, Xiang, Torr and Hospedales 2018).

rₖ = σ(g([cₖ, f(x)])),  where cₖ is the mean embedding of class k and g is a learned network. The loss is Σₖ(rₖ − yₖ)².

The paper sums a class's embeddings. Their mean is the same at one shot, and serves any number of shots.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import losses
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.methods.metric.embedding_method import DEFAULTS, EmbeddingMethod
from metajax.methods.metric.heads import Head
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.metric.protonet import prototypes
from metajax.methods.norm import Norm
from metajax.methods.recipe import Task, by_kind
from metajax.models.mlp import MLP
from metajax.models.network import as_network

DEFAULT_MODULE = MLP(1, (256,), batch_norm=True)


def relation(
    model: Any,
    module: Any = DEFAULT_MODULE,
    *,
    shape: Sequence[int] | None = None,
    norm: Norm = "support",
    **options: Any,
) -> MetricLearner:
    """Learn the comparison too. The outputs are log rₖ. `options` go to `metric_based`.

    Args:
        module: g, any model that gives one number for each pair. A pair is joined along its last axis.
        shape: of one embedding, such as (5, 5, 64) for a convolutional g. Without it, embeddings are flat.
        norm: if it is "transductive", as in the paper, g's batch norm measures the queries' pairs. Otherwise it
            measures those of the support examples.
    """
    network, transductive = as_network(module), norm == "transductive"

    def pairs(centres: Array, z: Array) -> Array:
        if shape and math.prod(shape) != z.shape[1]:
            raise InputError(f"An embedding has {z.shape[1]} numbers, which do not fill the shape {tuple(shape)}.")
        sides = jnp.broadcast_arrays(centres, z[:, None])
        return jnp.concatenate([side.reshape(-1, *(shape or z.shape[1:])) for side in sides], -1)

    def init(key: Array, width: int) -> Tree:
        one = pairs(jnp.zeros((1, width)), jnp.zeros((1, width)))
        weights = network.init(key, one)
        outputs, _ = jax.eval_shape(network.apply, weights, one)
        if sum(leaf.size for leaf in jax.tree.leaves(outputs)) != 1:
            shapes = jax.tree.map(lambda leaf: leaf.shape[1:], outputs)
            raise InputError(f"The relation module must give one number for each pair, not the shape {shapes}.")
        return weights

    def measuring(weights: Tree, centres: Array, present: Array, z: Array, real: Array) -> tuple[Array, Tree]:
        return network.apply(weights, pairs(centres, z), mask=(real[:, None] & present).ravel())

    def fit(weights: Tree, z: Array, labels: Array) -> Tree:
        centres, member = prototypes(z, labels), labels != 0
        statistics = None if transductive else measuring(weights, centres, member.any(0), z, member.any(1))[1]
        return centres, member.any(0), statistics

    def logits(weights: Tree, summary: Tree, queries: Array, real: Any = None) -> Array:
        centres, present, statistics = summary
        if transductive:
            scores, _ = measuring(weights, centres, present, queries, real)
        else:
            scores, _ = network.apply(weights, pairs(centres, queries), statistics=statistics)
        return jax.nn.log_sigmoid(scores.reshape(len(queries), -1))

    head = Head(fit, logits, init, transductive=transductive, query_loss=_squared_error)
    return metric_based(model, head, norm=norm, **options)


def _squared_error(log_relations: Array, labels: Array, mask: Array | None) -> Array:
    return labels.shape[1] * losses.mse(jnp.exp(log_relations), labels, mask)


class Relation(EmbeddingMethod, frozen=True):
    """Learn a network that compares a query with each class."""

    name = "relation"
    title = "Relation Network"
    defaults = by_kind(DEFAULTS, characters={"train_ways": 15, "steps": 2_000})

    def learner(self, task: Task) -> MetricLearner:
        return relation(task.network(None), norm=self.norm)
