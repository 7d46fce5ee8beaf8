"""The training loop. It is a convenience: a trainer's `init` and `step` are all that it rests on."""

import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any, NamedTuple

import jax
import optax
from jax import Array
from tqdm import tqdm

from metajax.core import adapters
from metajax.core.errors import DivergenceError, InputError, require_at_least
from metajax.core.learner import Learner
from metajax.core.sources import Source, Tasks, as_source, episode_shapes
from metajax.core.types import Tree
from metajax.training import hosts
from metajax.training.callbacks import Callback
from metajax.training.devices import Devices
from metajax.training.evaluate import Evaluator
from metajax.training.feed import Feed
from metajax.training.folder import Line, RunFolder, versions
from metajax.training.journal import Journal
from metajax.training.program import program_of
from metajax.training.step import Stepper
from metajax.training.trainer import Progress, trainer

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
    deadline = time.monotonic() + 60 * (math.inf if max_minutes is None else max_minutes)
    require_at_least(0, steps=steps)
    require_at_least(1, validate_every=validate_every, log_every=log_every)
    key = jax.random.key(0) if key is None else key
    training = trainer(learner, tasks, optimizer, tasks_per_step, devices=devices, micro_batch=micro_batch)
    validate = None
    if validation is not None:
        validation = as_source(validation)
        validation_key = jax.random.split(key, 3)[2]
        validate = Evaluator(learner, validation, validation_episodes, validation_key, devices, micro_batch).held()
    settings = {
        **(settings or {}),
        "tasks_per_step": tasks_per_step,
        "key": jax.random.key_data(key).tolist(),
        "log_every": log_every,
        "training_data": _describe(training.source),
        "validation_data": None
        if validation is None
        else [*_describe(validation), validation_episodes, validate_every],
    }
    stepper = Stepper(training)
    progress, totals = stepper.start(key, params)
    if validate:
        validate.require_direction(progress.params, progress.state)
    run_folder = RunFolder(folder) if folder is not None and hosts.is_first() else None
    program = program_of(training, progress, versions(), drawn=params is None) if run_folder else None
    journal = Journal(run_folder, validate, log_every, validate_every, callbacks)

    with (
        journal.opened(progress, totals, settings, steps, program) as progress,
        _held_signals() as caught,
        ExitStack() as stack,
    ):
        step, stream = int(progress.step), training.source.stream
        feed = stream and stack.enter_context(Feed(stream, tasks_per_step, step, steps).running())
        bar = stack.enter_context(_bar(step, steps, progress_bar))
        failure: Exception | None = None
        stride, uninterrupted, going = 1, 1, 1
        while step < steps and uninterrupted and going and not failure:
            began, until = time.monotonic(), min(step + stride, journal.next_entry(step), steps)
            block, ended = None, False
            if feed:
                wanted = min(until - step, feed.block_steps)
                block, count = feed.take(wanted)
                until, ended = step + count, count < wanted
            if until > step:
                progress, journal.totals, failure = stepper.advance(progress, journal.totals, until, block)
                stride = max(1, min(steps, int(CALL_SECONDS * (until - step) / (time.monotonic() - began))))
                bar.update(int(progress.step) - step)
                step = int(progress.step)
                failure = failure or _recorded(journal, progress)
                bar.set_postfix(_latest(journal.history), refresh=False)
            if ended:
                failure = failure or feed.error or _ran_out(step, steps, tasks_per_step)
            in_time = time.monotonic() < deadline
            stride, uninterrupted, going = hosts.least(stride, not caught, in_time and not (ended or journal.stopped))
        best = journal.close(progress, validate=bool(uninterrupted and not failure))
        hosts.wait_for_all()  # a scheduler kills every host once one has ended, though the first may still be saving
    if failure:
        raise failure
    weights = adapters.fill(best.params, progress.frozen), best.state
    params, state = jax.tree.map(jax.numpy.asarray, jax.device_get(weights))
    return Run(params, state, step, int(best.step), journal.history, journal.seconds, progress)


def _recorded(journal: Journal, progress: Progress) -> Exception | None:
    """What went wrong in validation or in a callback, to be raised once the run has been saved."""
    try:
        journal.record(progress)
    except DivergenceError as error:
        return DivergenceError(f"Validation failed at step {int(progress.step)}. {error}")
    except Exception as error:
        return error
    return None


def _ran_out(step: int, steps: int, tasks_per_step: int) -> InputError | None:
    if step == 0:
        return InputError(f"The iterable has fewer episodes than the {tasks_per_step} of one step.")
    warnings.warn(f"The episodes ran out after {step} of {steps} steps, so training has stopped there.", stacklevel=3)
    return None


def _describe(source: Source) -> list[Any]:
    shapes = [list(leaf.shape) for leaf in jax.tree.leaves(episode_shapes(source)) if leaf.ndim > 1]
    return [source.fingerprint, shapes]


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
