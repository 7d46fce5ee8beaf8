"""A differentiable ridge-regression head, R2-D2 (Bertinetto, Henriques, Torr and Vedaldi 2019).

W = Zᵀ(ZZᵀ + λI)⁻¹Y,  and the logits are a·f(x)·W, with λ and a meta-learned.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.methods.metric.embedding_method import DEFAULTS, EmbeddingMethod
from metajax.methods.metric.heads import Head
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.recipe import Task, by_kind


def ridge(model: Any, penalty: float = 10.0, scale: float = 10.0, **options: Any) -> MetricLearner:
    """Fit a linear classifier in closed form. λ starts at `penalty`. `options` go to `metric_based`."""
    if min(penalty, scale) <= 0:
        raise InputError(f"penalty and scale must be above 0, not {penalty} and {scale}.")

    def init(key: Array, width: int) -> Tree:
        return {"log_penalty": jnp.log(penalty), "log_scale": jnp.array(math.log(scale))}

    def fit(params: Tree, z: Array, labels: Array) -> Array:
        z = _with_ones(z) * (labels != 0).any(1, keepdims=True)
        gram = z @ z.T + jnp.exp(params["log_penalty"]) * jnp.eye(len(z))  # n by n, however wide z is
        return z.T @ jax.scipy.linalg.solve(gram, labels.astype(gram.dtype), assume_a="pos")

    def logits(params: Tree, weights: Array, queries: Array) -> Array:
        return jnp.exp(params["log_scale"]) * _with_ones(queries) @ weights

    return metric_based(model, Head(fit, logits, init, transductive=False), **options)


def _with_ones(z: Array) -> Array:
    return jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)


class Ridge(EmbeddingMethod, frozen=True):
    """Fit a linear classifier in closed form (R2-D2)."""

    name = "ridge"
    title = "R2-D2"
    defaults = by_kind(DEFAULTS, characters={"steps": 500})

    def learner(self, task: Task) -> MetricLearner:
        return ridge(task.network(None), norm=self.norm)
