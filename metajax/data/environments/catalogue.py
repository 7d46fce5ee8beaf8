"""Environments by name, as `--data NAME` chooses them."""

from typing import Literal, NamedTuple, get_args

from metajax.core.errors import InputError
from metajax.data.environments.bandits import bandits
from metajax.data.environments.family import Environments, require_environments
from metajax.data.environments.navigation import navigation

Kind = Literal["control", "bandits"]  # which of a method's defaults suit the tasks


class Named(NamedTuple):
    tasks: Environments
    summary: str
    kind: Kind


ENVIRONMENTS: dict[str, Named] = {}


def register_environments(name: str, tasks: Environments, summary: str = "", kind: Kind = "control") -> None:
    """Make `--data NAME` mean these tasks, with the methods' defaults for that `kind`."""
    require_environments(tasks)
    if kind not in get_args(Kind):
        raise InputError(f"kind must be one of {', '.join(get_args(Kind))}, not {kind!r}.")
    ENVIRONMENTS[name] = Named(tasks, summary, kind)


def environments_named(name: str) -> Environments:
    if name not in ENVIRONMENTS:
        raise InputError(
            f"There are no environments named {name!r}. Choose one of {', '.join(ENVIRONMENTS)}. If they are your "
            "own, first import the file that registers them, as with `metajax --import FILE.py`."
        )
    return ENVIRONMENTS[name].tasks


register_environments("navigation", navigation(), "reinforcement learning: find a hidden goal in the plane")
for _name, _arms in {"bandits": 5, "bandits-10": 10, "bandits-50": 50}.items():
    register_environments(_name, bandits(_arms), f"reinforcement learning: {_arms} Bernoulli arms", "bandits")
