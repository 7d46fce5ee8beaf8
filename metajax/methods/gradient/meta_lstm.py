"""Meta-LSTM (Ravi and Larochelle 2017).

θₜ = fₜ ⊙ θₜ₋₁ − iₜ ⊙ ∇L_S(θₜ₋₁),  where an LSTM sets the gates and θ₀ is learned, without second derivatives.
"""

from typing import Any

from metajax.core import gradients, losses
from metajax.core.learner import Learner
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.optimizers.lstm_rules import gated_lstm


def meta_lstm(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    rate: float = 0.01,
    steps: int = 5,
    hidden: int = 20,
    **options: Any,
) -> Learner:
    """Learn an initialisation and an LSTM rule that starts as SGD at `rate`. `options` go to `gradient_based`."""
    options = {"gradient": gradients.first_order(), **options}
    return gradient_based(model, loss, gated_lstm(hidden, rate), steps, **options)
