"""Reptile (Nichol, Achiam and Schulman 2018).

φ = k optimizer steps on the support set from θ,  θ ← θ + ε·(φ − θ).
"""

from typing import Any

import optax

from metajax.core import gradients, losses
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.methods.gradient.gradient_based import gradient_based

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
