"""How the meta-gradient is taken: the choices for `gradient=`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Metrics, Tree

__all__ = [
    "Evolution",
    "Gradient",
    "evolution",
    "first_order",
    "implicit",
    "only_derivative",
    "reptile",
    "truncated",
    "unrolled",
]

# Of I + ∇²L_S/λ, which is at least 1 on a convex problem. Near 0, one task would swamp the meta-gradient.
LEAST_CURVATURE = 0.1

QueryLoss = Callable[[Tree], tuple[Array, Metrics]]
SupportLoss = Callable[[Tree], Array]
Estimator = Callable[[QueryLoss, SupportLoss, Tree, Tree], tuple[Array, Metrics]]


class Gradient(NamedTuple):
    """A way to differentiate the query loss with respect to where the inner loop starts."""

    exact_steps: int | None = None  # how many of the last steps keep their second derivatives; None is all
    checkpoint: bool = False  # recompute each step's activations rather than store them
    proximal: float = 0.0  # λ of a term λ/2·‖φ − θ‖² added to the inner objective
    # (query loss, support loss, θ, φ) -> the query loss at φ, with a derivative that replaces the loop's
    estimator: Estimator | None = None
    # With an estimator: (support loss, θ, φ) -> φ, with a derivative that replaces the loop's
    solution: Callable[[SupportLoss, Tree, Tree], Tree] | None = None


class Evolution(NamedTuple):
    """See `evolution`."""

    sigma: float


def unrolled(checkpoint: bool = False) -> Gradient:
    """The exact gradient. With `checkpoint`, a step stores only its weights, for a third more work."""
    return Gradient(checkpoint=checkpoint)


def first_order() -> Gradient:
    """Treat every inner gradient as a constant: with SGD, the query gradient at the adapted weights."""
    return Gradient(exact_steps=0)


def truncated(k: int, checkpoint: bool = False) -> Gradient:
    """Exact through the last `k` steps, and first-order through those before."""
    require_at_least(0, k=k)
    return Gradient(exact_steps=k, checkpoint=checkpoint)


def reptile() -> Gradient:
    """θ − φ, so that an outer SGD step of size ε moves θ that share of the way to φ (Nichol et al. 2018)."""

    def estimator(query_loss: QueryLoss, _: SupportLoss, start: Tree, end: Tree) -> tuple[Array, Metrics]:
        loss, metrics = lax.stop_gradient(query_loss(end))
        return loss + only_derivative(optax.tree.sub(start, end), start), metrics

    return Gradient(exact_steps=0, estimator=estimator)


def implicit(proximal: float = 2.0, solver_steps: int = 5) -> Gradient:
    """(I + ∇²L_S/λ)⁻¹ ∇L_Q, by the implicit function theorem (iMAML, Rajeswaran et al. 2019).

    The inner loop minimises L_S + λ/2·‖φ − θ‖² and is assumed to have converged; memory does not grow with
    its steps. The metric `solver_residual` is the relative residual left by conjugate gradients.
    """
    require_at_least(0, solver_steps=solver_steps)
    if proximal <= 0:
        raise InputError(f"Implicit gradients need proximal > 0, or φ does not depend on θ; got {proximal}.")

    def linearised(support_loss: SupportLoss, start: Tree, end: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
        """φ solves φ = θ − ∇L_S/λ. Returns that right side, and the product with I + ∇²L_S/λ."""
        support_gradient, hessian_times = jax.linearize(jax.grad(support_loss), end)
        # Through ∇L_S, whatever else the objective reads gets its share of the derivative.
        fixed_point = optax.tree.add_scale(start, -1 / proximal, support_gradient)
        return fixed_point, lambda v: optax.tree.add_scale(v, 1 / proximal, hessian_times(v))

    def estimator(query_loss: QueryLoss, support_loss: SupportLoss, start: Tree, end: Tree) -> tuple[Array, Metrics]:
        (loss, metrics), target = jax.value_and_grad(query_loss, has_aux=True)(end)
        fixed_point, times = linearised(support_loss, start, end)
        solved, residual = _conjugate_gradients(
            lambda v: lax.stop_gradient(times(v)), lax.stop_gradient(target), solver_steps
        )
        return loss + only_derivative(solved, fixed_point), {**metrics, "solver_residual": residual}

    def solution(support_loss: SupportLoss, start: Tree, end: Tree) -> Tree:
        fixed_point, times = linearised(support_loss, start, end)
        zero = optax.tree.sub(fixed_point, lax.stop_gradient(fixed_point))

        def solve(times: Callable[[Tree], Tree], target: Tree) -> Tree:
            return _conjugate_gradients(times, target, solver_steps)[0]

        return optax.tree.add(end, lax.custom_linear_solve(times, zero, solve, symmetric=True))

    return Gradient(exact_steps=0, proximal=proximal, estimator=estimator, solution=solution)


def evolution(sigma: float = 0.01) -> Evolution:
    """Persistent evolution strategies with noise of this size, for `learn_to_optimize`."""
    if sigma <= 0:
        raise InputError(f"sigma must be above 0, not {sigma}.")
    return Evolution(sigma)


def only_derivative(cotangent: Tree, value: Tree) -> Array:
    """Zero, with `cotangent` as its derivative with respect to `value`."""
    return optax.tree.vdot(lax.stop_gradient(cotangent), optax.tree.sub(value, lax.stop_gradient(value)))


def _conjugate_gradients(times: Callable[[Tree], Tree], target: Tree, steps: int) -> tuple[Tree, Array]:
    """Solve `times(x) = target`. A network's Hessian is indefinite, so stop where curvature is too low."""
    vdot, add_scale = optax.tree.vdot, optax.tree.add_scale

    def step(solver: Tree, _: None) -> tuple[Tree, None]:
        x, residual, direction, squared = solver
        image = times(direction)
        curvature = vdot(direction, image)
        size = jnp.where(curvature > LEAST_CURVATURE * vdot(direction, direction), squared / curvature, 0)
        residual = add_scale(residual, -size, image)
        remaining = vdot(residual, residual)
        turned = add_scale(residual, remaining / squared, direction)
        return (add_scale(x, size, direction), residual, optax.tree.where(size > 0, turned, direction), remaining), None

    total = vdot(target, target)
    (x, _, _, remaining), _ = lax.scan(step, (optax.tree.zeros_like(target), target, target, total), length=steps)
    # With no step taken, the first-order gradient is a better answer than none.
    x = optax.tree.where(vdot(x, x) > 0, x, target)
    return x, jnp.sqrt(remaining / jnp.maximum(total, jnp.finfo(total.dtype).tiny))
