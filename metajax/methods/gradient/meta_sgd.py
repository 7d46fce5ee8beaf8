"""Meta-SGD (Li, Zhou, Chen and Li 2017).

φ = θ − α ⊙ ∇L_S(θ),  where α has the shape of θ and is meta-learned with it.
"""

from typing import Any

from metajax.core import losses, rules
from metajax.core.learner import Learner
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.gradient_based import gradient_based
from metajax.methods.recipe import by_kind


def meta_sgd(
    model: Any, loss: losses.Loss = losses.cross_entropy, rate: float = 0.01, steps: int = 1, **options: Any
) -> Learner:
    """Learn an initialisation and a rate per weight, from `rate`. `options` go to `gradient_based`."""
    return gradient_based(model, loss, rules.learned_rates(rate), steps, **options)


class MetaSgd(WholeModel, frozen=True):
    """MAML with a learned rate for every weight."""

    name = "meta-sgd"
    title = "Meta-SGD"
    defaults = by_kind(
        DEFAULTS, {"inner": "learned-rates", "inner_steps": 1, "test_steps": 1}, characters={"steps": 4_000}
    )
