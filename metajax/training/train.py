"""The training loop. It is a convenience: `meta_grad` and an optimizer are all that it rests on."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

import jax
import optax
from jax import Array
from tqdm import tqdm

from metajax.core.errors import DivergenceError, require_at_least
from metajax.core.sources import as_pytree, episode_shapes
from metajax.core.types import Learner, Tasks, Tree
from metajax.training import hosts
from metajax.training.devices import Devices
from metajax.training.evaluate import evaluator
from metajax.training.folder import Line, RunFolder
from metajax.training.journal import Journal
from metajax.training.step import Progress, Stepper

CALL_SECONDS = 1.5  # of one compiled call: long enough to reuse its working memory, short enough to answer Ctrl-C


class Run(NamedTuple):
    """`params` and `state` are the best on validation if there was any, and otherwise the last."""

    params: Tree
    state: Tree
    step: int  # steps taken, over all sittings
    best_step: int  # where `params` come from
    history: list[Line]  # the lines of metrics.jsonl
    seconds: float
    last: Progress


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
        params: start from these, rather than from `learner.init`.
        validation: tasks on which the best step is chosen, always with the same episodes.
        folder: where to keep checkpoints and logs. A run that is already there is resumed.
        settings: JSON values to record in the folder, which must be the same on resuming.
        max_minutes: stop, resumably, this long after the call.
        progress_bar: the default shows it on a terminal.
        devices, micro_batch: as in `meta_grad`.
    """
    deadline = time.monotonic() + 60 * (math.inf if max_minutes is None else max_minutes)
    require_at_least(0, steps=steps)
    require_at_least(1, tasks_per_step=tasks_per_step, validate_every=validate_every, log_every=log_every)
    key = jax.random.key(0) if key is None else key
    init_key, step_key, validation_key = jax.random.split(key, 3)
    validate = None
    if validation is not None:
        validate = evaluator(learner, validation, validation_episodes, validation_key, devices, micro_batch)
    run_folder = RunFolder(folder) if folder is not None and hosts.is_first() else None
    journal = Journal(run_folder, validate, log_every, validate_every)
    stepper = Stepper(learner, tasks, optimizer, tasks_per_step, step_key, devices, micro_batch)
    settings = {
        **(settings or {}),
        "tasks_per_step": tasks_per_step,
        "key": jax.random.key_data(key).tolist(),
        "log_every": log_every,
        "training_data": _describe(tasks),
        "validation_data": validation and [*_describe(validation), validation_episodes, validate_every],
    }

    with journal.opened(stepper.start(init_key, params), settings, steps) as progress, _held_signals() as caught:
        step, stride, failure, uninterrupted, in_time = int(progress.step), 1, None, 1, 1
        with _bar(step, steps, progress_bar) as bar:
            while step < steps and uninterrupted and in_time and not failure:
                began, until = time.monotonic(), min(step + stride, journal.next_entry(step), steps)
                progress, failure = stepper.advance(stepper.layout.replicate(progress), until)
                stride = max(1, min(steps, int(CALL_SECONDS * (until - step) / (time.monotonic() - began))))
                bar.update(int(progress.step) - step)
                step = int(progress.step)
                try:
                    progress = progress if failure else journal.record(progress)
                except DivergenceError as error:
                    failure = DivergenceError(f"Validation failed at step {step}. {error}")
                bar.set_postfix(_latest(journal.history), refresh=False)
                stride, uninterrupted, in_time = hosts.least(stride, not caught, time.monotonic() < deadline)
        best = journal.close(progress, validate=bool(uninterrupted and not failure))
    if failure:
        raise failure
    params, state = jax.tree.map(jax.numpy.asarray, jax.device_get((best.params, best.state)))
    return Run(params, state, step, int(best.step), journal.history, journal.seconds, progress)


def _describe(tasks: Tasks) -> list[Any]:
    shapes = [list(leaf.shape) for leaf in jax.tree.leaves(episode_shapes(as_pytree(tasks)))]
    return [getattr(tasks, "fingerprint", None), shapes]


def _bar(step: int, steps: int, shown: bool | None) -> tqdm:
    terminal = sys.stderr.isatty()
    hidden = not (hosts.is_first() and (terminal if shown is None else shown))
    seconds = 0.1 if terminal else 10  # spare a log file
    return tqdm(total=max(steps, step), initial=step, unit="step", disable=hidden, mininterval=seconds, miniters=1)


def _latest(history: list[Line]) -> Line:
    return {name: value for line in history[-100:] for name, value in line.items() if name not in ("step", "seconds")}


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM until the block has ended. A second one acts at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def hold(number: int, _: Any) -> None:
        caught.append(number)
        signal.signal(number, previous[number])

    previous: dict[int, Any] = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for number in caught:
        signal.raise_signal(number)
