"""Many seeds and rates in one program."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import optax

from metajax.core.errors import DivergenceError, InputError
from metajax.core.learner import Learner
from metajax.core.sources import Tasks
from metajax.core.types import Tree
from metajax.training.callbacks import Callback
from metajax.training.devices import Devices
from metajax.training.grid import Grid, Point, grid_of
from metajax.training.loop import Member, Run, train_together


def sweep(
    learner: Learner | Callable[[Any], Learner],
    tasks: Tasks,
    optimizer: optax.GradientTransformation | Callable[[Any], optax.GradientTransformation],
    steps: int,
    tasks_per_step: int = 32,
    *,
    seeds: int | Iterable[int] = 1,
    rates: Iterable[float] | None = None,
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
) -> dict[Point, Run]:
    """`train` for each seed and rate, mapped over one compiled step. The runs are keyed by `(seed, rate)`.

    Each is, up to rounding, the run of `train` with `key=jax.random.key(seed)`. One that diverges stops with a
    warning, and the others go on. For example: `sweep(learner, tasks, optax.adam, 1000, seeds=4, rates=[1e-3, 1e-2])`.

    Args:
        learner, optimizer: with `rates`, either or both is a function of the rate, which may be a traced number.
        seeds: how many, from 0, or which.
        callbacks: each sees the lines of every run, and `StopTraining` ends only the run whose line it is.
        folder: gets a run folder for each, which is resumed if it is there.
    """
    grid = grid_of(seeds, rates, "rate")
    if (callable(learner) or callable(optimizer)) != bool(grid.rates):
        raise InputError(
            "rates= goes with a learner or an optimizer that is a function of the rate, such as optax.adam. "
            "Give both, or neither."
        )

    def at_rate(rate: Any) -> tuple[Learner, optax.GradientTransformation]:
        return learner(rate) if callable(learner) else learner, optimizer(rate) if callable(optimizer) else optimizer

    if folder is not None:
        grid.keep(folder)
    made, members = functools.cache(at_rate), []
    for point in grid.points:
        own = None if folder is None else Path(folder) / grid.name(point)
        key = jax.random.key(point.seed)
        members.append(Member(*made(point.rate), key, params, own, settings, callbacks, point.rate or 0.0))
    outcomes = train_together(
        members,
        tasks,
        steps,
        tasks_per_step,
        at_rate=at_rate,
        validation=validation,
        validation_episodes=validation_episodes,
        validate_every=validate_every,
        log_every=log_every,
        max_minutes=max_minutes,
        progress_bar=progress_bar,
        devices=devices,
        micro_batch=micro_batch,
    )
    return surviving(grid, outcomes)


def surviving(grid: Grid, outcomes: Sequence[tuple[Run, Exception | None]]) -> dict[Point, Run]:
    """Some rates are expected to diverge, so that is an error only if every run does."""
    failures = {grid.name(point): error for point, (_, error) in zip(grid.points, outcomes, strict=True) if error}
    for error in failures.values():
        if len(failures) == len(outcomes) or not isinstance(error, DivergenceError):
            raise error
    for name, error in failures.items():
        warnings.warn(f"The run {name} diverged. {error}", stacklevel=3)
    return {point: run for point, (run, _) in zip(grid.points, outcomes, strict=True)}
