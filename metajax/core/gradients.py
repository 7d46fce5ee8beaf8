"""How the meta-gradient is taken: the choices for `gradient=`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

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
ROUNDING = 100  # times the precision: a residual or a curvature below this share of the first is noise

Checkpoint = bool | Literal["nested"]
QueryLoss = Callable[[Tree], tuple[Array, Metrics]]
SupportLoss = Callable[[Tree], Array]
Linear = Callable[[Tree], Tree]
Estimator = Callable[[QueryLoss, SupportLoss, Tree, Tree], tuple[Array, Metrics]]


class Gradient(NamedTuple):
    """A way to differentiate the query loss with respect to the inner loop's start, and to what it reads."""

    exact_steps: int | None = None  # how many of the last steps keep their second derivatives; None is all
    checkpoint: Checkpoint = False  # what is computed again rather than stored; see `unrolled`
    proximal: float = 0.0  # λ of a term λ/2·‖φ − θ‖² added to the inner objective
    # (query loss, support loss, θ, φ) -> the query loss at φ, with a derivative that replaces the loop's
    estimator: Estimator | None = None
    # With an estimator: (support loss, θ, φ) -> φ, with a derivative that replaces the loop's
    solution: Callable[[SupportLoss, Tree, Tree], Tree] | None = None
    learns_start: bool = True  # False if the start's derivative is always zero


class Evolution(NamedTuple):
    """See `evolution`."""

    sigma: float


def unrolled(checkpoint: Checkpoint = False) -> Gradient:
    """The exact gradient. With `checkpoint`, a step stores only its weights, for a third more work.

    With `checkpoint="nested"`, most of those are computed again too. Memory then grows with the logarithm of the
    steps, and so does the work of each.
    """
    if checkpoint not in (False, True, "nested"):
        raise InputError(f'checkpoint must be False, True or "nested", not {checkpoint!r}.')
    return Gradient(checkpoint=checkpoint)


def first_order() -> Gradient:
    """Treat every inner gradient as a constant: with SGD, the query gradient at the adapted weights.

    In `InnerLoop.run`, whatever else the objective reads gets the derivative of the last step alone.
    """
    return Gradient(exact_steps=0)


def truncated(k: int, checkpoint: Checkpoint = False) -> Gradient:
    """Exact through the last `k` steps, and first-order through those before."""
    require_at_least(0, k=k)
    return unrolled(checkpoint)._replace(exact_steps=k)


def reptile() -> Gradient:
    """θ − φ, so that an outer SGD step of size ε moves θ that share of the way to φ (Nichol et al. 2018)."""

    def estimator(query_loss: QueryLoss, _: SupportLoss, start: Tree, end: Tree) -> tuple[Array, Metrics]:
        loss, metrics = lax.stop_gradient(query_loss(end))
        return loss + only_derivative(optax.tree.sub(start, end), start), metrics

    return Gradient(exact_steps=0, estimator=estimator)


def implicit(proximal: float = 2.0, solver_steps: int = 5, damping: float = 0.0) -> Gradient:
    """(I + ∇²L_S/λ)⁻¹ ∇L_Q, by the implicit function theorem (iMAML, Rajeswaran et al. 2019).

    The inner loop is assumed to have converged, and memory does not grow with its steps. Anything else h that
    the objective reads gets −∂ₕ∇L_S (∇²L_S + λI)⁻¹ ∇L_Q. Here λ is `proximal + damping`. At λ = 0, the minimum must
    be a strict one, and θ gets no gradient. Only first derivatives are right.

    Args:
        proximal: the inner loop minimises L_S + proximal/2·‖φ − θ‖². With 0, it solves the objective as it is.
        solver_steps: of conjugate gradients. The metric `solver_residual` is the relative residual that they leave.
        damping: steadies the solver where the objective is flat, and changes nothing in the inner loop.
    """
    require_at_least(0, solver_steps=solver_steps)
    for name, value in {"proximal": proximal, "damping": damping}.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and at least 0, not {value}.")
    strength = proximal + damping

    def linearised(support_loss: SupportLoss, start: Tree, end: Tree) -> tuple[Tree, Linear]:
        """The two sides of (I + ∇²L_S/λ) dφ = d(θ − ∇L_S/λ), or at λ = 0 of ∇²L_S dφ = d(−∇L_S), with φ held."""
        # Through ∇L_S, whatever else the objective reads gets its share of the derivative.
        support_gradient, hessian_times = jax.linearize(jax.grad(support_loss), end)
        if not strength:
            return optax.tree.scale(-1, support_gradient), hessian_times
        fixed_point = optax.tree.add_scale(start, -1 / strength, support_gradient)
        return fixed_point, lambda v: optax.tree.add_scale(v, 1 / strength, hessian_times(v))

    solve = partial(conjugate_gradients, steps=solver_steps, damped=strength > 0)

    def estimator(query_loss: QueryLoss, support_loss: SupportLoss, start: Tree, end: Tree) -> tuple[Array, Metrics]:
        (loss, metrics), target = jax.value_and_grad(query_loss, has_aux=True)(end)
        fixed_point, times = linearised(support_loss, start, end)
        solved, residual = solve(lambda v: lax.stop_gradient(times(v)), lax.stop_gradient(target))
        return loss + only_derivative(solved, fixed_point), {**metrics, "solver_residual": residual}

    def solution(support_loss: SupportLoss, start: Tree, end: Tree) -> Tree:
        fixed_point, times = linearised(support_loss, start, end)
        # As one vector, since JAX cannot transpose a solve in which only some of the arrays have a derivative.
        zero, as_tree = ravel_pytree(optax.tree.sub(fixed_point, lax.stop_gradient(fixed_point)))
        change = lax.custom_linear_solve(
            lambda v: ravel_pytree(times(as_tree(v)))[0], zero, lambda *system: solve(*system)[0], symmetric=True
        )
        return optax.tree.add(end, as_tree(change))

    return Gradient(exact_steps=0, proximal=proximal, estimator=estimator, solution=solution, learns_start=strength > 0)


def evolution(sigma: float = 0.01) -> Evolution:
    """Persistent evolution strategies with noise of this size, for `learn_to_optimize`."""
    if sigma <= 0:
        raise InputError(f"sigma must be above 0, not {sigma}.")
    return Evolution(sigma)


def only_derivative(cotangent: Tree, value: Tree) -> Array:
    """Zero, with `cotangent` as its derivative with respect to `value`."""
    return optax.tree.vdot(lax.stop_gradient(cotangent), optax.tree.sub(value, lax.stop_gradient(value)))


def conjugate_gradients(times: Linear, target: Tree, steps: int, damped: bool) -> tuple[Tree, Array]:
    """Solve `times(x) = target`. A network's Hessian is indefinite, so stop where curvature is too low."""
    vdot, add_scale = optax.tree.vdot, optax.tree.add_scale
    total = vdot(target, target)
    least: Array | float = LEAST_CURVATURE
    if not damped:  # the objective alone then sets the scale, and may be flat along some directions
        noise = ROUNDING * jnp.finfo(total.dtype).eps
        least = noise * optax.tree.norm(times(target)) / jnp.sqrt(total)

    def step(solver: Tree, _: None) -> tuple[Tree, None]:
        x, residual, direction, squared = solver
        image = times(direction)
        curvature = vdot(direction, image)
        usable = curvature > least * vdot(direction, direction)
        if not damped:  # beyond convergence, rounding errors would grow along the flat directions
            usable &= squared > noise**2 * total
        size = jnp.where(usable, squared / curvature, 0)
        residual = add_scale(residual, -size, image)
        remaining = vdot(residual, residual)
        turned = add_scale(residual, remaining / squared, direction)
        return (add_scale(x, size, direction), residual, optax.tree.where(size > 0, turned, direction), remaining), None

    (x, _, _, remaining), _ = lax.scan(step, (optax.tree.zeros_like(target), target, target, total), length=steps)
    # With no step taken, the first-order gradient is a better answer than none.
    x = optax.tree.where(vdot(x, x) > 0, x, target)
    return x, jnp.sqrt(remaining / jnp.maximum(total, jnp.finfo(total.dtype).tiny))
