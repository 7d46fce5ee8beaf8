"""CAVIA (Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson 2019).

φ₀ = 0,  φₜ₊₁ = φₜ − α∇_φ L_S(θ, φₜ),  and θ descends L_Q(θ, φ_T). Only the context φ adapts, and the network reads it:

    appended to the input:   f([x, φ])
    modulating features:     f((1 + γ) ⊙ h(x) + β),  where γ and β are linear in φ (FiLM)
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import batches, losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.core.types import Batch, Network, Tree
from metajax.methods.gradient.choices import DEFAULTS, GradientMethod
from metajax.methods.gradient.maml import maml
from metajax.methods.recipe import Task, by_kind
from metajax.models.mlp import MLP
from metajax.models.network import as_network

DEFAULT_INNER = optax.sgd(1.0)


def cavia(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 1,
    *,
    context: int = 5,
    features: Any = None,
    **options: Any,
) -> Learner:
    """Adapt a few numbers that the model reads, and none of its weights. `options` go to `gradient_based`.

    A task's context is `adapted.weights["context"]`.

    Args:
        context: how many numbers there are. They are appended to the last axis of the model's input.
        features: a network that comes before `model`. The context then scales and shifts the last axis of its
            outputs instead. Use it with batch norm, which would subtract an appended context again.
    """
    require_at_least(1, context=context)
    network = as_network(model)
    network = _appending(network, context) if features is None else _modulating(as_network(features), network, context)

    def prepare(weights: Tree, support: Batch) -> Tree:
        return {**weights, "context": jnp.zeros(context)}

    return maml(network, loss, inner, steps, prepare=prepare, **{"adapt": "context", **options})


def _appending(network: Network, size: int) -> Network:
    def appended(x: Tree, context: Array) -> Array:
        if not jax.tree_util.all_leaves([x]) or jnp.ndim(x) < 2:
            raise InputError(
                "The context is appended to one array of [n, ..., width] inputs, not to inputs of shape "
                f"{jax.tree.map(jnp.shape, x)}. Pass features=, a network that makes such an array."
            )
        x = batches.as_inputs(x)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise InputError(f"The context cannot be appended to {x.dtype} inputs. Pass features=, to embed them.")
        return jnp.concatenate([x, jnp.broadcast_to(context, (*x.shape[:-1], size))], -1)

    def init(key: Array, x: Tree) -> Tree:
        return {"model": network.init(key, appended(x, jnp.zeros(size)))}

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Tree, Tree]:
        return network.apply(weights["model"], appended(x, weights["context"]), **modes)

    return network._replace(init=init, apply=apply)


def _modulating(features: Network, network: Network, size: int) -> Network:
    def init(key: Array, x: Tree) -> Tree:
        features_key, film_key, model_key = jax.random.split(key, 3)
        weights = features.init(features_key, x)
        h, _ = features.apply(weights, x)
        if not isinstance(h, Array):
            raise InputError("features= must give one array. Choose it with metajax.models.with_output(model, 0).")
        film = jax.random.normal(film_key, (size, 2 * h.shape[-1])) / size**0.5
        return {"features": weights, "film": film, "model": network.init(model_key, h)}

    def apply(weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Any = None) -> Tree:
        def run(name: str, part: Network, x: Tree, key: Array | None) -> tuple[Tree, Tree]:
            own = statistics[name] if statistics else ({} if statistics == {} and part.has_statistics else None)
            return part.apply(weights[name], x, statistics=own, mask=mask, key=key)

        features_key, model_key = (None, None) if key is None else jax.random.split(key)
        h, before = run("features", features, x, features_key)
        scale, shift = jnp.split(weights["context"] @ weights["film"], 2)
        outputs, after = run("model", network, (1 + scale) * h + shift, model_key)
        return outputs, {"features": before, "model": after}

    return Network(init, apply, features.has_statistics or network.has_statistics)


class Cavia(GradientMethod, frozen=True):
    """Adapt a few context parameters that the network reads."""

    name = "cavia"
    title = "CAVIA"
    defaults = by_kind(
        DEFAULTS,
        {"adapt": "context", "inner_rate": 10.0, "inner_steps": 2, "test_steps": 2},
        regression={"context": 5, "inner_rate": 1.0, "inner_steps": 1, "test_steps": 1},
    )

    context: Count = 100

    def learner(self, task: Task) -> Learner:
        if task.regression:
            return cavia(task.network(1), task.loss, context=self.context, **self.choices())
        head = MLP(task.outputs, hidden=())
        return cavia(head, task.loss, context=self.context, features=task.network(None), **self.choices())
