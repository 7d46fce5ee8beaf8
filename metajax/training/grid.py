"""The seeds and rates of a sweep, and the folder that holds a run for each."""

import math
import numbers
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import msgspec

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.core.fields import Seed
from metajax.training import hosts
from metajax.training.folder import SWEEP_FILE


class Point(NamedTuple):
    """One run of a sweep."""

    seed: int
    rate: float | None = None


class Grid(msgspec.Struct, frozen=True):
    """Every seed at every rate. It is the contents of sweep.json."""

    seeds: tuple[Seed, ...]
    rates: tuple[float, ...] = ()
    setting: str = ""  # what the rates are values of
    format: int = storage.FORMAT

    @property
    def points(self) -> list[Point]:
        return [Point(seed, rate) for rate in self.rates or [None] for seed in self.seeds]  # type: ignore[list-item]

    def name(self, point: Point) -> str:
        return f"{self.setting}-{point.rate}-" * bool(self.rates) + f"seed-{point.seed}"

    def keep(self, folder: str | PathLike[str]) -> None:
        """Record it in the folder, along with the seeds and rates that are there."""
        path, stored = Path(folder), stored_grid(folder)
        if not hosts.is_first():
            return
        if stored is None and (path.is_file() or any(path.glob("[!.]*"))):
            raise InputError(f"{path} holds one run, or other files. Choose a new or empty folder for several runs.")
        stored = stored or self
        if stored.setting != self.setting:
            raise InputError(
                f"{path} holds a sweep over {stored.setting or 'seeds alone'}, not over "
                f"{self.setting or 'seeds alone'}. Use another folder."
            )
        seeds, rates = dict.fromkeys(stored.seeds + self.seeds), dict.fromkeys(stored.rates + self.rates)
        path.mkdir(parents=True, exist_ok=True)
        storage.write_json(path / SWEEP_FILE, msgspec.to_builtins(Grid(tuple(seeds), tuple(rates), self.setting)))


def grid_of(seeds: int | Iterable[int], rates: Iterable[float] | None, setting: str) -> Grid:
    """A number of seeds counts from 0."""
    seeds = list(range(seeds) if isinstance(seeds, numbers.Integral) else seeds)  # type: ignore[arg-type]
    if not (seeds and all(isinstance(seed, numbers.Integral) and 0 <= seed < 2**32 for seed in seeds)):
        raise InputError(f"seeds is a count of at least 1, or whole numbers from 0 to 2**32 - 1, not {seeds}.")
    try:
        values = () if rates is None else tuple(map(float, rates))
    except (TypeError, ValueError) as error:
        raise InputError(f"The values of {setting} must be a list of numbers, not {rates!r}.") from error
    if rates is not None and not (values and all(map(math.isfinite, values))):
        raise InputError(f"A sweep needs at least one value of {setting}, and finite ones, not {list(values)}.")
    for name, chosen in {"seed": seeds, setting: values}.items():
        if len(set(chosen)) < len(chosen):
            raise InputError(f"A {name} comes twice in {list(chosen)}, and would give the same run twice.")
    return Grid(tuple(map(int, seeds)), values, setting if values else "")


def stored_grid(folder: str | PathLike[str]) -> Grid | None:
    """None, unless the folder holds a sweep."""
    if not (file := Path(folder) / SWEEP_FILE).is_file():
        return None
    try:
        grid = msgspec.json.decode(file.read_bytes(), type=Grid)
    except msgspec.MsgspecError as error:
        raise InputError(f"{file} is damaged, or is another program's ({error}).") from error
    storage.check_format(grid.format, file)
    if not grid.seeds or (grid.rates and not grid.setting.isidentifier()):  # the setting is part of folders' names
        raise InputError(f"{file} is damaged: it names no seed, or no setting.")
    return grid
