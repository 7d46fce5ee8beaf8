"""ANIL (Raghu et al. 2020) and BOIL (Oh et al. 2021): MAML on one end of the network.

Only the head (ANIL) or only the body (BOIL) takes inner steps. The outer loop trains both.
"""

from typing import Any

from metajax.core.learner import Learner
from metajax.methods.gradient.maml import maml


def anil(model: Any, *args: Any, **options: Any) -> Learner:
    """Adapt the head alone; the body runs once per task. It takes the arguments of `maml`."""
    return maml(model, *args, adapt="head", **options)


def boil(model: Any, *args: Any, **options: Any) -> Learner:
    """Adapt the body to a fixed head, which must not start at zero. It takes the arguments of `maml`."""
    return maml(model, *args, adapt="body", **options)
