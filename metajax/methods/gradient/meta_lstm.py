"""Meta-LSTM (Ravi and Larochelle 2017).

θₜ = fₜ ⊙ θₜ₋₁ − iₜ ⊙ ∇L_S(θₜ₋₁),  where an LSTM sets the gates and θ₀ is learned, without second derivatives.
"""

from typing import Any

from metajax.core import gradients, losses
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.optimizers.lstm_rules import gated_lstm
from metajax.methods.recipe import by_kind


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


class MetaLstm(WholeModel, frozen=True):
    """An LSTM learns the inner steps, from a learned initialisation."""

    name = "meta-lstm"
    title = "Meta-LSTM"
    defaults = by_kind(
        DEFAULTS,
        {"inner": "lstm", "gradient": "first-order", "inner_steps": 2, "test_steps": 2},
        characters={"model": "conv4", "width": 32, "inner_rate": 0.1, "steps": 1_200, "tasks_per_step": 4},
    )

    hidden: Count = 8

    def rule(self) -> Any:
        return gated_lstm(self.hidden, self.inner_rate) if self.inner == "lstm" else super().rule()
