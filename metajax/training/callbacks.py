"""Functions that `train` calls with each line of its log."""

from collections.abc import Callable
from typing import Any, NamedTuple

from metajax.core.errors import InputError, require_at_least
from metajax.training.trainer import Progress

__all__ = ["Event", "StopTraining", "early_stopping", "log_to"]


class StopTraining(Exception):
    """A callback raises it to end the run, which is saved and returned as usual."""


class Event(NamedTuple):
    """A line of the log: the training means, or a validation score."""

    step: int
    metrics: dict[str, float]
    progress: Progress
    since_best: int | None  # validations since the score last improved; None if the run has no validation


Callback = Callable[[Event], Any]


def early_stopping(patience: int) -> Callback:
    """Stop once `patience` validations in a row have not improved on the best."""
    require_at_least(1, patience=patience)

    def stop_if_stalled(event: Event) -> None:
        if event.since_best is None:
            raise InputError("Early stopping watches the validation score. Pass validation= to train.")
        if event.since_best >= patience:
            raise StopTraining

    return stop_if_stalled


def log_to(log: Callable[..., Any]) -> Callback:
    """Call `log(metrics, step=step)`, as `wandb.log` and `mlflow.log_metrics` expect."""
    return lambda event: log(event.metrics, step=event.step)
