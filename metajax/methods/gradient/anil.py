"""ANIL (Raghu et al. 2020) and BOIL (Oh et al. 2021): MAML on one end of the network.

Only the head (ANIL) or only the body (BOIL) takes inner steps. The outer loop trains both.
"""

from typing import Any

from metajax.core.learner import Learner
from metajax.methods.gradient.choices import DEFAULTS, WholeModel
from metajax.methods.gradient.maml import maml
from metajax.methods.recipe import by_kind


def anil(model: Any, *args: Any, **options: Any) -> Learner:
    """Adapt the head alone; the body runs once per task. It takes the arguments of `maml`."""
    return maml(model, *args, adapt="head", **options)


def boil(model: Any, *args: Any, **options: Any) -> Learner:
    """Adapt the body to a fixed head, which must not start at zero. It takes the arguments of `maml`."""
    return maml(model, *args, adapt="body", **options)


class Anil(WholeModel, frozen=True):
    """MAML that adapts only the head."""

    name = "anil"
    title = "ANIL"
    defaults = by_kind(
        DEFAULTS, {"adapt": "head", "inner_steps": 3, "test_steps": 5}, characters={"inner_rate": 0.1, "steps": 2_500}
    )


class Boil(WholeModel, frozen=True):
    """MAML that adapts only the body."""

    name = "boil"
    title = "BOIL"
    defaults = by_kind(DEFAULTS, {"adapt": "body", "zero_head": False}, characters={"inner_rate": 0.5, "steps": 3_000})
