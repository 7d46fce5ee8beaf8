"""Reptile (Nichol, Achiam and Schulman 2018).

φ = k optimizer steps on the support set from θ,  θ ← θ + ε·(φ − θ).
"""

from typing import Any

import optax

from metajax.core import gradients, losses
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.recipe import by_kind, table

PAPER_INNER = optax.adam(1e-3, b1=0.0)


def reptile(
    model: Any,
    loss: losses.Loss = losses.cross_entropy,
    inner: Rule | optax.GradientTransformation = PAPER_INNER,
    steps: int = 5,
    **options: Any,
) -> Learner:
    """Move the initialisation towards each task's solution. `options` go to `gradient_based`.

    The meta-gradient is θ − φ, so the paper's outer step is `optax.sgd(ε)`. The queries only report
    progress. The paper never resets the inner Adam; that is `carry_inner_state=True`.
    """
    return gradient_based(model, loss, inner, steps, gradient=gradients.reptile(), **options)


class Reptile(WholeModel, frozen=True):
    """Move the initialisation towards each task's solution."""

    name = "reptile"
    title = "Reptile"
    # Labels are shuffled, so all that Reptile could teach a classifier's head is noise. It stays at zero.
    defaults = by_kind(
        DEFAULTS,
        {"gradient": "reptile", "outer_rate": 0.5, "queries": 1, "validate_every": 1_000},
        **table(
            ("learn", "inner", "inner_rate", "inner_steps", "test_steps", "train_shots", "steps", "tasks_per_step"),
            regression=("all", "sgd", 0.005, 10, 32, 50, 20_000, 4),
            characters=("body", "adam", 3e-3, 5, 10, 10, 3_000, 2),
            photos=("body", "adam", 1e-3, 8, 20, 15, 30_000, 4),
            features=("body", "adam", 3e-3, 5, 10, 10, 3_000, 4),
        ),
    )

    inner_batch: Count = 10

    def choices(self) -> dict[str, Any]:
        choices = {**super().choices(), "batch_size": self.inner_batch}
        if self.inner == "adam":  # as in the paper: with no momentum, and never reset
            choices |= {"inner": optax.adam(self.inner_rate, b1=0.0), "carry_inner_state": True}
        return choices

    def optimizer(self, rate: optax.Schedule) -> optax.GradientTransformation:
        return optax.sgd(rate)
