"""MetaOptNet's support vector machine (Lee, Maji, Ravichandran and Soatto 2019), which is Crammer and Singer's.

A = argmin ½·tr(Aᵀ(ZZᵀ + δI)A) − tr(YᵀA),  where A ≤ C·Y and each row of A sums to 0.
The logits are a·f(x)·ZᵀA, with a meta-learned.

An interior-point method finds which bounds hold with equality. Given those, A solves a linear system, and its
derivative is that system's. So the meta-gradient is exact, and passes through none of the solver's steps.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.errors import InputError
from metajax.core.fields import Amount
from metajax.core.types import Tree
from metajax.methods.metric.embedding_method import DEFAULTS, EmbeddingMethod
from metajax.methods.metric.heads import Head
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.recipe import Task, by_kind

MOST_STEPS = 100  # of the solver, which usually takes 10 to 25


def svm(model: Any, cost: float = 0.1, damping: float = 1.0, scale: float = 10.0, **options: Any) -> MetricLearner:
    """Fit a linear multi-class SVM to the support set, as MetaOptNet does. `options` go to `metric_based`.

    Args:
        cost: C, the price of a violated margin.
        damping: δ, which makes the solution unique. The authors' code has 1; the textbook SVM is its limit at 0.
        scale: where a starts.
    """
    if not all(0 < value < math.inf for value in (cost, damping, scale)):
        raise InputError(f"cost, damping and scale must be finite and above 0, not {cost}, {damping} and {scale}.")

    def init(key: Array, width: int) -> Tree:
        return {"log_scale": jnp.array(math.log(scale))}

    def fit(params: Tree, z: Array, labels: Array) -> Array:
        z = z * (labels != 0).any(1, keepdims=True)
        return z.T @ dual_solution(z @ z.T + damping * jnp.eye(len(z)), labels.astype(z.dtype), cost)

    def logits(params: Tree, weights: Array, queries: Array) -> Array:
        return jnp.exp(params["log_scale"]) * queries @ weights

    return metric_based(model, Head(fit, logits, init, transductive=False), **options)


def dual_solution(gram: Array, labels: Array, cost: float) -> Array:
    """A, `[n, ways]`, for a positive definite `gram`. It is 0 for padding and for absent classes."""
    used = (labels != 0).any(1, keepdims=True) & (labels != 0).any(0)
    # In this unit the solver meets numbers near 1, however long the embeddings are.
    unit = lax.stop_gradient(jnp.diag(gram).mean(where=used.any(1)))
    gram, bounds = gram / unit, cost * unit * labels
    near, free = _interior_point(*lax.stop_gradient((gram, labels, bounds)), used)
    a = jnp.where(free, near, bounds)
    change, _ = _newton_step(gram, jnp.zeros_like(a), free, labels - gram @ a, -a.sum(1))
    return (a + change) / unit


def _newton_step(gram: Array, diagonal: Array, free: Array, target: Array, sums: Array) -> tuple[Array, Array]:
    """X and ν such that gram·X + diagonal ⊙ X + ν = target where `free`, X is 0 elsewhere, and its rows have `sums`.

    Only ν couples the classes, so this inverts one n by n matrix for each.
    """
    identity = jnp.eye(len(gram), dtype=gram.dtype)

    def inverse(diagonal: Array, free: Array) -> Array:
        both = free[:, None] & free
        return both * jax.scipy.linalg.solve(
            jnp.where(both, gram + jnp.diag(diagonal), identity), identity, assume_a="pos"
        )

    inverses = jax.vmap(inverse, 1)(diagonal, free)
    unconstrained = jnp.einsum("kij,jk->ik", inverses, target)
    coupling = inverses.sum(0) + identity * ~free.any(1)
    nu = jax.scipy.linalg.solve(coupling, unconstrained.sum(1) - sums, assume_a="pos")
    return unconstrained - (inverses @ nu).T, nu


class _Point(NamedTuple):
    a: Array
    nu: Array  # the multipliers of the rows' sums
    slack: Array  # bounds − a, once the solver has converged
    multipliers: Array  # of the bounds
    steps: Array


def _interior_point(gram: Array, labels: Array, bounds: Array, used: Array) -> tuple[Array, Array]:
    """Nearly the solution, and which of its entries are below their bounds. Both are NaN and True if it fails."""
    size = jnp.minimum(bounds.max(), 1)  # of a typical entry

    def gap(point: _Point) -> Array:
        return (point.slack * point.multipliers).mean(where=used)

    def unsolved(point: _Point) -> Array:
        return gap(point) > 0.1 * jnp.finfo(gram.dtype).eps * size

    def step(point: _Point) -> _Point:
        a, nu, slack, multipliers, steps = point
        aim, excess = 0.1 * gap(point), a + slack - bounds
        target = labels - gram @ a - nu[:, None] - (aim + multipliers * excess) / slack
        a_change, nu_change = _newton_step(gram, multipliers / slack, used, target, -a.sum(1))
        slack_change = used * (-excess - a_change)
        multiplier_change = used * ((aim - multipliers * slack_change) / slack - multipliers)
        # The longest step, up to 1, that keeps both positive.
        length = 0.99 / jnp.maximum(0.99, jnp.maximum(-slack_change / slack, -multiplier_change / multipliers).max())
        change = _Point(a_change, nu_change, slack_change, multiplier_change, steps)
        return optax.tree.add_scale(point, length, change)._replace(steps=steps + 1)

    slack = jnp.maximum(bounds, 0) + size
    start = _Point(jnp.zeros_like(bounds), jnp.zeros_like(bounds[:, 0]), slack, size / slack, jnp.zeros((), int))
    end = lax.while_loop(lambda point: unsolved(point) & (point.steps < MOST_STEPS), step, start)
    failed = unsolved(end) | ~jnp.isfinite(gap(end))
    return jnp.where(failed, jnp.nan, end.a), failed | (used & (end.slack > size * end.multipliers))


class Svm(EmbeddingMethod, frozen=True):
    """Fit a linear support vector machine (MetaOptNet)."""

    name = "svm"
    title = "MetaOptNet-SVM"
    defaults = by_kind(DEFAULTS, characters={"steps": 500})

    cost: Amount = 0.1

    def learner(self, task: Task) -> MetricLearner:
        return svm(task.network(None), self.cost, norm=self.norm)
