"""What the learners of reinforcement learning share: how they are watched and scored."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from metajax.core.learner import Learner
from metajax.core.metrics import RETURN, Metric
from metajax.core.types import Metrics, Tree


class Behaviour(NamedTuple):
    """What an agent did while it adapted to one task. The arrays start `[steps, repeats]`."""

    observations: Tree
    rewards: Array
    stages: Array  # how many gradient steps or episodes came before; −1 where nothing happened

    def returns(self, stages: int) -> Array:
        """The mean return of an episode at each stage."""
        return (self.rewards[..., None] * jax.nn.one_hot(self.stages, stages)).sum(0).mean(0)


@dataclasses.dataclass(frozen=True)
class Agent(Learner):
    """A learner whose tasks are environments. Its `test` gives the `return`, and the `returns` at each stage.

    Attributes:
        behave: `(params, task, key) -> Behaviour`, as in testing.
        stage: what it adapts by, in the plural.
    """

    behave: Callable[[Tree, Tree, Array], Behaviour] | None = None
    stage: str = ""
    score: Metric = RETURN
    exact: bool = False  # the meta-gradient is that of an expectation, which no single draw's slope matches


def scoring(
    behave: Callable[..., Behaviour], stages: int, headline: Callable[[Array], Array]
) -> Callable[..., Metrics]:
    """An agent's `test`. `headline` makes one figure of the returns at each stage."""

    def test(params: Tree, task: Tree, key: Array) -> Metrics:
        returns = behave(params, task, key).returns(stages)
        return {"return": headline(returns), "returns": returns}

    return test
