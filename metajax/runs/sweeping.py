"""Training a spec at several seeds and rates in one program, into a folder of run folders."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import optax
from msgspec.structs import replace

from metajax.core.errors import InputError
from metajax.core.learner import Learner, given
from metajax.runs.spec import Spec
from metajax.runs.training import prepared, spec_for, time_limit
from metajax.training.folder import RunFolder
from metajax.training.grid import Grid, Point, grid_of, stored_grid
from metajax.training.loop import Member, Run, train_together
from metajax.training.sweep import surviving


def sweep(
    out: str | PathLike[str],
    method: str | None = None,
    data: str | None = None,
    *,
    seeds: int | Iterable[int] | None = None,
    over: Mapping[str, Iterable[float]] | None = None,
    max_minutes: float | None = None,
    progress_bar: bool | None = None,
    **choices: Any,
) -> dict[Point, Run]:
    """`train` at several `seeds`, and `over` the values of one rate, such as `{"outer_rate": [1e-3, 1e-2]}`.

    The values replace any other choice of that rate. A number of seeds counts from the setting `seed`. A sweep
    that is in `out` supplies what is not chosen. If the time ends during a pre-training, no run is returned.
    """
    left, choices, stored = time_limit(max_minutes), given(**choices), stored_grid(out)
    grid = _chosen_grid(stored, seeds, over, choices)
    begun = [folder for folder in folders_in(out).values() if folder.record_file.exists()]
    shared = {name: value for name, value in choices.items() if name not in ("seed", grid.setting)}
    base = spec_for(max(begun, key=RunFolder.has_checkpoint).path if begun else None, method, data, **shared)
    if grid.rates and grid.setting not in (rates := _rates_of(base)):
        raise InputError(f"A sweep is over one of {', '.join(rates)}, not {grid.setting!r}.")
    specs = {}
    for point in grid.points:
        own = given(**{"seed": point.seed, grid.setting: point.rate})
        specs[point] = spec_for(Path(out) / grid.name(point), **base.choices() | own)
    grid.keep(out)

    members, setup = [], None
    # Runs that get the same objects share what is compiled for them.
    learners: dict[Any, Learner] = {}
    optimizers: dict[Any, optax.GradientTransformation] = {}
    for point, spec in specs.items():
        ready = prepared(spec, RunFolder(Path(out) / grid.name(point)), left, progress_bar)
        if isinstance(ready, Run):
            return {}
        setup, options = ready
        own_start = spec.pretraining and point.seed
        learner = learners.setdefault((grid.setting == "outer_rate" or point.rate, own_start), setup.learner)
        optimizer = optimizers.setdefault(point.rate, setup.optimizer)
        members.append(Member(learner, optimizer, jax.random.key(point.seed), **options, rate=point.rate or 0.0))
    assert setup

    def at_rate(rate: Any) -> tuple[Learner, optax.GradientTransformation]:
        """A spec is checked only when it is parsed, so it can hold a traced number."""
        if grid.setting == "outer_rate":
            return members[0].learner, base.method.optimizer(replace(base.outer, outer_rate=rate).schedule)
        spec = replace(base, method=replace(base.method, **{grid.setting: rate}))
        return spec.learner(), spec.method.optimizer(spec.outer.schedule)

    outcomes = train_together(
        members,
        setup.tasks,
        setup.steps,
        setup.tasks_per_step,
        at_rate=at_rate if grid.rates else None,
        validation=setup.validation,
        validation_episodes=setup.validation_episodes,
        validate_every=setup.validate_every,
        max_minutes=left(),
        progress_bar=progress_bar,
    )
    return surviving(grid, outcomes)


def folders_in(out: str | PathLike[str]) -> dict[Point, RunFolder]:
    """Where each run of the sweep in `out` is, or will be. Any other folder has none."""
    grid = stored_grid(out)
    return {point: RunFolder(Path(out) / grid.name(point)) for point in grid.points} if grid else {}


def _chosen_grid(
    stored: Grid | None,
    seeds: int | Iterable[int] | None,
    over: Mapping[str, Iterable[float]] | None,
    choices: Mapping[str, Any],
) -> Grid:
    if over is not None and len(over) != 1:
        raise InputError(f"A sweep is over one setting, not {len(over)}.")
    setting, rates = (
        next(iter(over.items())) if over else (stored.setting, stored.rates or None) if stored else ("", None)
    )
    if seeds is None:
        seeds = stored.seeds if stored and "seed" not in choices else 1
    if isinstance(seeds, int):
        if not (first := str(choices.get("seed", 0))).isdecimal():
            raise InputError(f"seed must be a whole number of at least 0, not {first}.")
        seeds = range(int(first), int(first) + seeds)
    elif "seed" in choices:
        raise InputError("Give a list of seeds, or a seed to count from, but not both.")
    return grid_of(seeds, rates, setting)


def _rates_of(spec: Spec) -> list[str]:
    own = [name for name in spec.method.__struct_fields__ if isinstance(getattr(spec.method, name), float)]
    return ["outer_rate", *own]
