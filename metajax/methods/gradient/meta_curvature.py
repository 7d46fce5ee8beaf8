"""Meta-Curvature (Park and Oliva 2019).

φ = θ − α·(G ×_out M_o ×_in M_i ×_window M_f),  where G is a layer's gradient and each M is a square matrix along
those of its axes. The matrices start as the identity and are meta-learned with θ. Any other weight, such as a bias,
has a learned scale for each entry.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import batches, losses
from metajax.core.learner import Learner
from metajax.core.rules import Rule, as_rule
from metajax.core.sources import STATIC
from metajax.core.structure import Layout, structure
from metajax.core.types import Episode, Tree
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.maml import DEFAULT_INNER, maml
from metajax.methods.recipe import Task, by_kind
from metajax.models.network import as_network


def meta_curvature(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 1,
    **options: Any,
) -> Learner:
    """MAML that learns to transform each layer's gradient before `inner` gets it. `options` go to `gradient_based`.

    The matrices are `params["rule"]["curvature"]`. Adapters, such as low-rank factors, get a scale for each entry.
    """
    network = as_network(model)
    learner = maml(network, loss, _transformed(as_rule(inner)), steps, **options)

    def init(key: Array, episode: Episode) -> Tree:
        """A rule sees only the weights. Which of their axes are inputs must be read from the model."""
        params = learner.init(key, episode)
        if "adapters" in params:
            return params
        weights, x = params["weights"], batches.checked_episode(episode).support.x
        layouts = iter(structure(lambda weights, x: network.apply(weights, x)[0], weights, x).layouts)
        curvature = jax.tree.map(lambda _, ones: _identity(ones, next(layouts)), weights, params["rule"]["curvature"])
        return {**params, "rule": {**params["rule"], "curvature": curvature}}

    return learner._replace(init=init)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Curvature:
    """The matrices of one weight. Layers that a scan has stacked each have their own."""

    matrices: dict[str, Array]  # "outputs", "inputs" and a kernel's "window", each [*stacked, size, size]
    layout: Layout = field(metadata=STATIC)

    def __mul__(self, gradient: Array) -> Array:
        stacked, groups = _axes(gradient, self.layout)
        for name, axes in groups.items():
            front = range(len(stacked) + len(axes))
            moved = jnp.moveaxis(gradient, stacked + axes, front)
            product = self.matrices[name] @ moved.reshape(*self.matrices[name].shape[:-1], -1)
            gradient = jnp.moveaxis(product.reshape(moved.shape), front, stacked + axes)
        return gradient


def _axes(weight: Array, layout: Layout) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """The axes that stack layers, and those along which each matrix acts."""
    stacked = tuple(axis for axis in range(weight.ndim) if axis not in layout.inputs + layout.outputs)
    channels = tuple(axis for axis in layout.inputs if axis not in layout.window)
    groups = {"window": layout.window, "inputs": channels, "outputs": layout.outputs}
    return stacked, {name: axes for name, axes in groups.items() if axes}


def _identity(ones: Array | None, layout: Layout | None) -> Array | Curvature | None:
    if ones is None or layout is None:
        return ones
    stacked, groups = _axes(ones, layout)
    layers = [ones.shape[axis] for axis in stacked]
    sizes = {name: math.prod(ones.shape[axis] for axis in axes) for name, axes in groups.items()}
    return Curvature(
        {name: jnp.tile(jnp.eye(n, dtype=ones.dtype), (*layers, 1, 1)) for name, n in sizes.items()}, layout
    )


def _transformed(rule: Rule) -> Rule:
    def init(key: Array, weights: Tree) -> Tree:
        return {"curvature": optax.tree.ones_like(weights), "inner": rule.init and rule.init(key, weights)}

    def step(params: Tree, state: Tree, weights: Tree, grads: Tree, loss: Array, **extras: Any) -> tuple[Tree, Tree]:
        grads = jax.tree.map(lambda gradient, curvature: curvature * gradient, grads, params["curvature"])
        return rule.step(params["inner"], state, weights, grads, loss, **extras)

    def start(params: Tree, weights: Tree) -> Tree:
        return rule.start(params["inner"], weights)

    return rule._replace(start=start, step=step, init=init, recipe=None)


class MetaCurvature(WholeModel, frozen=True):
    """MAML with learned matrices that transform each layer's gradient."""

    name = "meta-curvature"
    title = "Meta-Curvature"
    defaults = by_kind(DEFAULTS, {"inner_steps": 1, "test_steps": 1}, characters={"steps": 4_000})

    def learner(self, task: Task) -> Learner:
        return self.made_by(meta_curvature, task)
