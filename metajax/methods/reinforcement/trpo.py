"""Trust region policy optimisation (Schulman et al. 2015), as an optax optimizer.

The step is −√(2δ / gᵀF⁻¹g) · F⁻¹g, where F is the curvature of the KL divergence from the policy that acted. It is
shortened until the loss on the same samples has fallen and the divergence is at most δ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.gradients import conjugate_gradients
from metajax.core.types import Tree

BACKTRACK = 0.8


class TrustRegion(NamedTuple):
    """The state of `trpo`, which also tells how its last step went."""

    steps: Array
    divergence: Array
    share: Array  # of the full step that was taken: 0 if no length would do


def trpo(
    max_divergence: optax.ScalarOrSchedule = 0.01, *, solver_steps: int = 10, damping: float = 1e-2, tries: int = 15
) -> optax.GradientTransformationExtraArgs:
    """The outer optimizer that takes the best step within a bound on the KL divergence, for `maml_rl` and `rl2`.

    Args:
        max_divergence: δ, or a schedule of it.
        solver_steps: of conjugate gradients, each of which takes one product with F.
        damping: what is added to the diagonal of F.
        tries: how many lengths of step to try, each 0.8 of the last.
    """
    require_at_least(1, solver_steps=solver_steps, tries=tries)
    if not (damping > 0 and (callable(max_divergence) or max_divergence > 0)):
        raise InputError(f"max_divergence and damping must be above 0, not {max_divergence} and {damping}.")

    def init(params: Tree) -> TrustRegion:
        return TrustRegion(jnp.int32(0), jnp.zeros(()), jnp.zeros(()))

    def update(
        grads: Tree,
        state: TrustRegion,
        params: Tree = None,
        *,
        value: Any = None,
        surrogate_fn: Callable[[Tree], tuple[Array, Array]] | None = None,
        curvature_fn: Callable[[Tree], Tree] | None = None,
        **_: Any,
    ) -> tuple[Tree, TrustRegion]:
        if surrogate_fn is None or curvature_fn is None:
            raise InputError("trpo is the outer optimizer of a learner that has a surrogate, such as maml_rl or rl2.")
        bound = max_divergence(state.steps) if callable(max_divergence) else max_divergence

        def times(v: Tree) -> Tree:
            return optax.tree.add_scale(v, 1 / damping, curvature_fn(v))

        direction = conjugate_gradients(times, grads, solver_steps, damped=True)[0]
        # Conjugate gradients leave a residual at right angles to their answer, which spares a product here.
        curvature = damping * optax.tree.vdot(direction, grads)
        full_step = optax.tree.scale(jnp.where(curvature > 0, -jnp.sqrt(2 * bound / curvature), 0), direction)

        def attempt(search: Tree) -> Tree:
            tried = search[0]
            loss, divergence = surrogate_fn(optax.tree.add_scale(params, BACKTRACK**tried, full_step))
            return tried + 1, (loss < value) & (divergence <= bound), divergence.astype(float)

        tried, found, divergence = lax.while_loop(
            lambda search: (search[0] < tries) & ~search[1], attempt, (jnp.zeros(()), jnp.array(False), jnp.zeros(()))
        )
        share = jnp.where(found, BACKTRACK ** (tried - 1), 0)
        return optax.tree.scale(share, full_step), TrustRegion(state.steps + 1, jnp.where(found, divergence, 0), share)

    return optax.GradientTransformationExtraArgs(init, update)
