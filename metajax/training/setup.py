"""The arguments of one training run, gathered so that recipes and paper rows can hand them over."""

from typing import Any, NamedTuple

import optax
from jax import Array

from metajax.core.learner import Learner
from metajax.core.sources import Tasks
from metajax.training.train import Run, train


class Setup(NamedTuple):
    """Each field is the argument of `train` with that name."""

    learner: Learner
    tasks: Tasks
    optimizer: optax.GradientTransformation
    steps: int
    tasks_per_step: int
    validation: Tasks | None = None
    validate_every: int = 500
    validation_episodes: int = 500
    key: Array | None = None

    def train(self, **options: Any) -> Run:
        return train(**{**self._asdict(), **options})
