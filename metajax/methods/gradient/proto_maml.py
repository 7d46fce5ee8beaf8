"""Proto-MAML (Triantafillou et al. 2020).

MAML from a linear head that equals a Prototypical Network:  Wₖ = 2cₖ,  bₖ = −‖cₖ‖².
"""

from typing import Any

import jax.numpy as jnp
import optax

from metajax.core import gradients, losses
from metajax.core.rules import Rule
from metajax.core.types import Batch, Learner, Tree
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.metric.metric_based import label_matrix
from metajax.methods.metric.protonet import prototypes
from metajax.models.wrappers import flattened, with_head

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
        centres = prototypes(z, label_matrix(support, ways))
        return {"embedding": weights, "head": {"kernel": 2 * centres.T, "bias": -jnp.square(centres).sum(1)}}

    options = {"gradient": gradients.first_order(), "prepare": from_prototypes, **options}
    network = with_head(model, 1)._replace(init=embedding.init)  # the head is made anew for each task
    return gradient_based(network, losses.cross_entropy, inner, steps, **options)
