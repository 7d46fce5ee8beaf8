"""The training loop, for one run or for several that step together. It rests on a trainer's `init` and `step` alone."""

import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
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
from metajax.training.step import JointStepper, Stepper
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


class Member(NamedTuple):
    """What a run has to itself. The fields are `train`'s arguments, and the `rate` that a sweep gave it."""

    learner: Learner
    optimizer: optax.GradientTransformation
    key: Array
    params: Tree = None
    folder: str | PathLike[str] | None = None
    settings: dict[str, Any] | None = None
    callbacks: Sequence[Callback] = ()
    rate: float = 0.0


AtRate = Callable[[Array], tuple[Learner, optax.GradientTransformation]]


@dataclass
class _Running:
    journal: Journal
    progress: Progress
    failure: Exception | None = None
    going: bool = True

    @property
    def step(self) -> int:
        return int(self.progress.step)

    def closed(self, uninterrupted: bool) -> Run:
        journal, progress = self.journal, self.progress
        best = journal.close(progress, validate=uninterrupted and not self.failure)
        weights = adapters.fill(best.params, progress.frozen), best.state
        params, state = jax.tree.map(jax.numpy.asarray, jax.device_get(weights))
        return Run(params, state, self.step, int(best.step), journal.history, journal.seconds, progress)


def train_together(
    members: Sequence[Member],
    tasks: Tasks,
    steps: int,
    tasks_per_step: int,
    *,
    at_rate: AtRate | None = None,
    validation: Tasks | None = None,
    validation_episodes: int = 500,
    validate_every: int = 500,
    log_every: int = 50,
    max_minutes: float | None = None,
    progress_bar: bool | None = None,
    devices: Devices = None,
    micro_batch: int | None = None,
) -> list[tuple[Run, Exception | None]]:
    """Each member's run, and what ended it early, if anything did. The other arguments are `train`'s.

    All members step as the first does, or as `at_rate(their rate)` does. One that diverges leaves the others going.
    """
    deadline = time.monotonic() + 60 * (math.inf if max_minutes is None else max_minutes)
    require_at_least(0, steps=steps)
    require_at_least(1, validate_every=validate_every, log_every=log_every)
    source, validation = as_source(tasks), None if validation is None else as_source(validation)
    make_trainer = partial(trainer, tasks_per_step=tasks_per_step, devices=devices, micro_batch=micro_batch)
    # Members with the same learner and optimizer share what is compiled.
    steppers: dict[tuple[int, int], Stepper] = {}
    evaluators: dict[int, Evaluator] = {}

    def opened(member: Member) -> _Running:
        learner, key, validate = member.learner, member.key, None
        if (both := (id(learner), id(member.optimizer))) not in steppers:
            steppers[both] = Stepper(make_trainer(learner, source, member.optimizer))
        progress, totals = steppers[both].start(key, member.params)
        if validation is not None:
            if id(learner) not in evaluators:
                known = next(iter(evaluators.values()), None)
                evaluator = Evaluator(learner, validation, validation_episodes, key, devices, micro_batch).held(known)
                evaluator.require_direction(progress.params, progress.state)
                evaluators[id(learner)] = evaluator
            validate = partial(evaluators[id(learner)], key=jax.random.split(key, 3)[2])
        settings = {
            **(member.settings or {}),
            "tasks_per_step": tasks_per_step,
            "key": jax.random.key_data(key).tolist(),
            "log_every": log_every,
            "training_data": _describe(source),
            "validation_data": None
            if validation is None
            else [*_describe(validation), validation_episodes, validate_every],
        }
        folder = RunFolder(member.folder) if member.folder is not None and hosts.is_first() else None
        program = program_of(steppers[both].trainer, progress, versions(), member.params is None) if folder else None
        journal = Journal(folder, validate, log_every, validate_every, member.callbacks)
        return _Running(journal, stack.enter_context(journal.opened(progress, totals, settings, steps, program)))

    def trainer_at(rate: Array, source: Source, devices: Devices) -> Any:
        learner, optimizer = at_rate(rate) if at_rate else members[0][:2]
        return make_trainer(learner, source, optimizer, devices=devices)

    with ExitStack() as stack:
        runs = [opened(member) for member in members]
        stepper = next(iter(steppers.values()))
        if len(members) > 1:
            stepper = JointStepper(stepper.trainer, trainer_at, [member.rate for member in members], devices)
        caught = stack.enter_context(_held_signals())
        step = min(run.step for run in runs)
        feed = source.stream and stack.enter_context(Feed(source.stream, tasks_per_step, step, steps).running())
        bar = stack.enter_context(_bar(step, steps, progress_bar))
        stride, uninterrupted, going = 1, 1, 1
        while step < steps and uninterrupted and going:
            began, until = time.monotonic(), min(step + stride, runs[0].journal.next_entry(step), steps)
            block, ended = None, False
            if feed:
                wanted = min(until - step, feed.block_steps)
                block, count = feed.take(wanted)
                until, ended = step + count, count < wanted
            if until > step:
                _advance(stepper, runs, step, until, block)
                stride = max(1, min(steps, int(CALL_SECONDS * (until - step) / (time.monotonic() - began))))
                bar.update(min(until, max(run.step for run in runs)) - step)
                bar.set_postfix(_latest(runs[0].journal.history), refresh=False)
                step = until
            if ended and (unfinished := [run for run in runs if run.going and not run.failure]):
                failure = feed.error or _ran_out(step, steps, tasks_per_step)
                for run in unfinished:
                    run.failure = failure
            sound = all(isinstance(run.failure, DivergenceError | None) for run in runs)
            going = sound and not ended and time.monotonic() < deadline
            each = (not (run.failure or run.journal.stopped) for run in runs)
            stride, uninterrupted, going, *flags = hosts.least(stride, not caught, going, *each)
            for run, flag in zip(runs, flags, strict=True):
                run.going = bool(flag)
            going = going and any(flags)
        results = [(run.closed(bool(uninterrupted)), run.failure) for run in runs]
        hosts.wait_for_all()  # a scheduler kills every host once one has ended, though the first may still be saving
    return results


def _advance(stepper: Stepper, runs: list[_Running], step: int, until: int, block: Tree) -> None:
    """A run that has stopped, or that was resumed from beyond `until`, stays where it is."""
    ends = [until if run.going and run.step < until else 0 for run in runs]
    states = [(run.progress, run.journal.totals) for run in runs]
    for run, end, outcome in zip(runs, ends, stepper.advance_all(states, step, ends, block), strict=True):
        if end:
            run.progress, run.journal.totals, failure = outcome
            run.failure = failure or _recorded(run.journal, run.progress)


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
    warnings.warn(f"The episodes ran out after {step} of {steps} steps, so training has stopped there.", stacklevel=4)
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
