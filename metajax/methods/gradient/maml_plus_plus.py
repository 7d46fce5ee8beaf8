"""MAML++ (Antoniou, Edwards and Storkey 2019).

φₜ₊₁ = φₜ − αₜ∇L_S(φₜ) with a learned αₜ for each layer,  and the loss Σₜ wₜ·L_Q(φₜ).
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from metajax.core import losses, rules
from metajax.core.errors import require_at_least
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.recipe import by_kind

EARLY_SHARE = 0.03  # what remains of an early step's weight after annealing


def maml_plus_plus(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    rate: float = 0.1,
    steps: int = 5,
    anneal_steps: int = 5_000,
    **options: Any,
) -> Learner:
    """MAML with learned rates and a multi-step loss. `options` go to `gradient_based`.

    The weights wₜ start equal, and move to the last step over `anneal_steps` outer steps.
    """
    step_weights = annealed(steps, anneal_steps)
    return gradient_based(model, loss, rules.layer_rates(rate, steps), steps, step_weights=step_weights, **options)


def annealed(steps: int, anneal_steps: int) -> Callable[[Array], Array]:
    """wₜ, as a function of the outer step."""
    require_at_least(1, steps=steps, anneal_steps=anneal_steps)

    def step_weights(outer_step: Array) -> Array:
        early = jnp.maximum(1 - outer_step / anneal_steps, EARLY_SHARE) / steps
        return jnp.full(steps, early).at[-1].set(1 - early * (steps - 1))

    return step_weights


class MamlPlusPlus(WholeModel, frozen=True):
    """MAML with rates learned for each layer and step, and a loss after every step."""

    name = "maml-plus-plus"
    title = "MAML++"
    defaults = by_kind(
        DEFAULTS,
        {"inner": "layer-rates", "inner_steps": 3, "test_steps": 3},
        characters={"inner_steps": 2, "test_steps": 2, "steps": 2_000, "tasks_per_step": 4},
    )

    anneal_steps: Count = 1_000

    def choices(self) -> dict[str, Any]:
        return {**super().choices(), "step_weights": annealed(self.inner_steps, self.anneal_steps)}
