"""Proto-MAML (Triantafillou et al. 2020).

MAML from a linear head that equals a Prototypical Network:  Wₖ = 2cₖ,  bₖ = −‖cₖ‖².
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import gradients, losses
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.core.types import Batch, Tree
from metajax.methods.gradient.choices import GradientMethod
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.metric import embedding_method
from metajax.methods.metric.heads import exact_product, label_matrix
from metajax.methods.metric.protonet import prototypes
from metajax.methods.recipe import Task, by_kind
from metajax.models.wrappers import flattened

DEFAULT_INNER = optax.sgd(0.01)


def proto_maml(
    model: Any,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 5,
    *,
    ways: int | None = None,
    **options: Any,
) -> Learner:
    """`model` is an embedding, and `params` its weights. `ways` is as in `metric_based`.

    It is first-order by default, with the gradient flowing through the prototypes. Other `options` go to
    `gradient_based`, where the paths for `adapt=` begin with "embedding/" or "head/".
    """
    embedding = flattened(model)

    def from_prototypes(weights: Tree, support: Batch) -> Tree:
        z, _ = embedding.apply(weights, support.x, mask=support.mask)
        labels = label_matrix(support, ways)
        centres = prototypes(z, labels)
        bias = losses.hide_absent(-jnp.square(centres).sum(1), (labels != 0).any(0))
        return {"embedding": weights, "head": {"kernel": 2 * centres.T, "bias": bias}}

    options = {"gradient": gradients.first_order(), "prepare": from_prototypes, **options}

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        z, statistics = embedding.apply(weights["embedding"], x, **modes)
        return exact_product(z, weights["head"]["kernel"]) + weights["head"]["bias"], statistics

    return gradient_based(embedding._replace(apply=apply), losses.cross_entropy, inner, steps, **options)


class ProtoMaml(GradientMethod, frozen=True):
    """First-order MAML from a head made of the class means."""

    name = "proto-maml"
    title = "Proto-MAML"
    fixed_ways = False
    defaults = by_kind(
        embedding_method.BY_DISTANCE,
        {"norm": "support", "gradient": "first-order", "inner_rate": 0.01},
        characters={"train_ways": 20, "queries": 3, "steps": 500},
    )

    tempered: bool = False

    def learner(self, task: Task) -> Learner:
        return proto_maml(embedding_method.embedding(task, self.tempered), **self.choices())
