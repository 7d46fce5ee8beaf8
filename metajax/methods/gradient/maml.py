"""Model-Agnostic Meta-Learning (Finn, Abbeel and Levine 2017).

φ₀ = θ,  φₜ₊₁ = φₜ − α∇L_S(φₜ),  and θ descends L_Q(φ_T) through those steps.
"""

from typing import Any

import optax

from metajax.core import gradients, losses
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.recipe import by_kind

DEFAULT_INNER = optax.sgd(0.1)


def maml(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 1,
    **options: Any,
) -> Learner:
    """Learn an initialisation from which a few steps solve a task. `options` go to `gradient_based`."""
    return gradient_based(model, loss, inner, steps, **options)


def fomaml(model: Any, *args: Any, **options: Any) -> Learner:
    """First-order MAML, whose meta-gradient is ∇L_Q(φ_T). It takes the arguments of `maml`."""
    return maml(model, *args, gradient=gradients.first_order(), **options)


class Maml(WholeModel, frozen=True):
    """Learn an initialisation, through the inner steps."""

    name = "maml"
    title = "MAML"


class FirstOrderMaml(WholeModel, frozen=True):
    """MAML without second derivatives."""

    name = "fomaml"
    title = "First-order MAML"
    defaults = by_kind(
        DEFAULTS,
        {"gradient": "first-order"},
        characters={"inner_rate": 0.1, "inner_steps": 2, "test_steps": 5, "steps": 3_000},
    )
