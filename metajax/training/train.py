"""Training one run."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import jax
import optax
from jax import Array

from metajax.core.learner import Learner
from metajax.core.sources import Tasks
from metajax.core.types import Tree
from metajax.training.callbacks import Callback
from metajax.training.devices import Devices
from metajax.training.loop import Member, Run, train_together


def train(
    learner: Learner,
    tasks: Tasks,
    optimizer: optax.GradientTransformation,
    steps: int,
    tasks_per_step: int = 32,
    key: Array | None = None,
    *,
    params: Tree = None,
    validation: Tasks | None = None,
    validation_episodes: int = 500,
    validate_every: int = 500,
    log_every: int = 50,
    callbacks: Sequence[Callback] = (),
    folder: str | PathLike[str] | None = None,
    settings: dict[str, Any] | None = None,
    max_minutes: float | None = None,
    progress_bar: bool | None = None,
    devices: Devices = None,
    micro_batch: int | None = None,
) -> Run:
    """Meta-train until step `steps`. The learner needs only `init` and `loss`, unless there is `validation`.

    Ctrl-C and SIGTERM take effect after a checkpoint is saved. A loss or gradient that is not finite raises
    `DivergenceError`, after the last good step is saved.

    Args:
        tasks: a source of episodes, or any iterable of them.
        params: start from these, rather than from `learner.init`.
        validation: tasks on which the best step is chosen, always with the same episodes.
        callbacks: functions of an `Event`, called for each line of the log; see `metajax.callbacks`.
        folder: where to keep checkpoints and logs. A run that is already there is resumed.
        settings: JSON values to record in the folder, which must be the same on resuming.
        max_minutes: stop, resumably, this long after the call.
        progress_bar: the default shows it on a terminal.
        devices, micro_batch: as in `meta_grad`.
    """
    key = jax.random.key(0) if key is None else key
    ((run, failure),) = train_together(
        [Member(learner, optimizer, key, params, folder, settings, callbacks)],
        tasks,
        steps,
        tasks_per_step,
        validation=validation,
        validation_episodes=validation_episodes,
        validate_every=validate_every,
        log_every=log_every,
        max_minutes=max_minutes,
        progress_bar=progress_bar,
        devices=devices,
        micro_batch=micro_batch,
    )
    if failure:
        raise failure
    return run
