"""An environment in gymnax's convention, and a distribution over its parameters."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError, require_at_least
from metajax.core.sources import Source
from metajax.core.types import Tree


class Discrete(NamedTuple):
    """Actions that are the whole numbers below `n`."""

    n: int


class Box(NamedTuple):
    """Actions that are arrays of this shape, between `low` and `high`."""

    low: Any
    high: Any
    shape: tuple[int, ...]


class Environment(Protocol):
    """Pure functions, as gymnax has them. `params` is the task."""

    def reset(self, key: Array, params: Tree) -> tuple[Tree, Tree]:
        """The first `(observation, state)` of an episode."""

    def step(self, key: Array, state: Tree, action: Array, params: Tree) -> tuple[Any, ...]:
        """`(observation, state, reward, done, info)`, or with `terminated, truncated` in place of `done`."""

    def action_space(self, params: Tree) -> Any:
        """A `Discrete` or a `Box`, of metajax or of gymnax."""


@dataclass(frozen=True, eq=False)
class Environments(Source):
    """Tasks that are the parameters of one environment.

    Attributes:
        environment: it has gymnax's `reset`, `step` and `action_space`.
        draw: `key -> params`, which is one task.
        horizon: the most steps in an episode.
        goal: `params -> float[2]`. It declares that observations are points of a plane, so that paths can be plotted.
        fingerprint: JSON that changes with the tasks, so that a run folder notices.
    """

    environment: Environment
    draw: Callable[[Array], Tree]
    horizon: int
    _: KW_ONLY
    goal: Callable[[Tree], Array] | None = None
    fingerprint: Any = None

    def __post_init__(self) -> None:
        require_at_least(1, horizon=self.horizon)
        for name, arguments in _CONVENTION.items():
            try:
                inspect.signature(getattr(self.environment, name)).bind(*arguments)
            except (AttributeError, TypeError) as error:
                raise InputError(
                    f"An environment needs a pure {name}({', '.join(arguments)}), as in gymnax, which "
                    f"{type(self.environment).__name__} lacks. One that keeps its own state cannot be compiled."
                ) from error
        if not callable(self.draw):
            raise InputError(f"draw is a function from a key to the environment's parameters, not {self.draw!r}.")

    def sample(self, key: Array, state: Tree = None) -> Tree:
        return self.draw(key)


_CONVENTION = {"reset": ("key", "params"), "step": ("key", "state", "action", "params"), "action_space": ("params",)}


def transition(
    environment: Environment, key: Array, state: Tree, action: Array, task: Tree
) -> tuple[Tree, Tree, Array, Array]:
    """`(observation, state, reward, done)`, from a step in either of gymnax's forms."""
    results = environment.step(key, state, action, task)
    if len(results) not in (5, 6):
        raise InputError(
            "An environment's step returns (observation, state, reward, done, info), or (observation, state, "
            f"reward, terminated, truncated, info), not {len(results)} values."
        )
    observation, state, reward, *endings, _ = results
    if shaped := [shape for shape in map(jnp.shape, (reward, *endings)) if math.prod(shape) != 1]:
        raise InputError(f"An environment's reward and done are single numbers, not of shape {shaped[0]}.")
    return observation, state, jnp.asarray(reward, float).reshape(()), jnp.asarray(endings, bool).any()


def require_environments(tasks: Any) -> None:
    if not isinstance(tasks, Environments):
        raise InputError(
            "Reinforcement learning needs tasks such as metajax.data.navigation(), or your own in "
            f"metajax.data.Environments(environment, draw, horizon), not a {type(tasks).__name__}."
        )
