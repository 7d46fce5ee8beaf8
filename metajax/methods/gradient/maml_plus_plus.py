"""MAML++ (Antoniou, Edwards and Storkey 2019).

φₜ₊₁ = φₜ − αₜ∇L_S(φₜ) with a learned αₜ for each layer,  and the loss Σₜ wₜ·L_Q(φₜ).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from metajax.core import losses, rules
from metajax.core.errors import require_at_least
from metajax.core.learner import Learner
from metajax.methods.gradient.gradient_based import gradient_based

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
    require_at_least(1, steps=steps, anneal_steps=anneal_steps)

    def step_weights(outer_step: Array) -> Array:
        early = jnp.maximum(1 - outer_step / anneal_steps, EARLY_SHARE) / steps
        return jnp.full(steps, early).at[-1].set(1 - early * (steps - 1))

    return gradient_based(model, loss, rules.layer_rates(rate, steps), steps, step_weights=step_weights, **options)
