"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine 2019).

φ = argmin L_S + λ/2·‖φ − θ‖²,  with the meta-gradient (I + ∇²L_S(φ)/λ)⁻¹ ∇L_Q(φ).
"""

from typing import Any

import optax

from metajax.core import gradients, losses
from metajax.core.learner import Learner
from metajax.core.rules import Rule, stable_sgd
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.recipe import by_kind

DEFAULT_INNER = stable_sgd(0.1)


def imaml(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 16,
    proximal: float = 2.0,
    solver_steps: int = 5,
    damping: float = 0.0,
    **options: Any,
) -> Learner:
    """MAML whose gradient needs only where the inner loop ends. `options` go to `gradient_based`."""
    gradient = gradients.implicit(proximal, solver_steps, damping)
    return gradient_based(model, loss, inner, steps, gradient=gradient, **options)


class Imaml(WholeModel, frozen=True):
    """MAML by implicit gradients; a classifier adapts its head unless adapt=all."""

    name = "imaml"
    title = "iMAML"
    # The gradient assumes a converged inner loop, which a few steps give for a head but not for a whole Conv4.
    defaults = by_kind(
        by_kind(DEFAULTS, {"adapt": "head", "inner": "stable-sgd", "gradient": "implicit"}),
        {"inner_steps": 16, "test_steps": 16, "proximal": 0.3},
        regression={"proximal": 2.0, "adapt": "all"},
        characters={"inner_rate": 0.1, "steps": 2_000},
    )
