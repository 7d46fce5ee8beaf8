"""A run on disk: its settings, checkpoints, logs and best weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import filelock
import jax
import msgspec
import numpy as np

from metajax.core import storage
from metajax.core.adapters import paths
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.training.board import Board
from metajax.training.program import Program

PACKAGES = ("metajax", "jax", "flax", "optax", "numpy")
KEPT_CHECKPOINTS = 2
SWEEP_FILE = "sweep.json"  # in a folder of several runs
Line = dict[str, float]  # of metrics.jsonl: a step and its figures


def versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}


class Record(msgspec.Struct, frozen=True):
    """The contents of run.json."""

    format: int
    settings: dict[str, Any]
    versions: dict[str, str]
    steps: int  # the most that have been asked for
    program: Program | None = None


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.record_file, self.weights_file = self.path / "run.json", self.path / "best.safetensors"
        self.metrics_file, self.frozen_file = self.path / "metrics.jsonl", self.path / "frozen.safetensors"
        self._frozen_saved = False

    def record(self) -> Record:
        if (self.path / SWEEP_FILE).is_file():
            raise InputError(f"{self.path} holds several runs. Name one of the folders in it, or compare them.")
        if not self.record_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.record_file.name}.")
        try:
            content = json.loads(self.record_file.read_bytes())
            if isinstance(content, dict) and "settings" in content and isinstance(content.get("format"), int):
                storage.check_format(content["format"], self.record_file)
            record = msgspec.convert(content, Record)
        except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
            raise InputError(f"{self.record_file} is damaged, or is another program's ({error}).") from error
        checksum = content.pop("crc32", None)
        if (checksum is not None or record.format > 1) and checksum != storage.checksum({}, content):
            raise InputError(f"{self.record_file} is damaged: it does not match its checksum.")
        return _without_masks(record) if record.format == 1 else record

    def conflict(self, differences: list[str]) -> InputError:
        return InputError(
            f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
            "Use the same settings to resume it, or another folder."
        )

    @contextmanager
    def training(self, settings: dict[str, Any], steps: int, program: Program | None = None) -> Iterator[None]:
        """Create the run, or check that it is the same one, and keep other processes out of it."""
        with self._locked():
            record = Record(storage.FORMAT, json.loads(json.dumps(settings)), versions(), steps, program)
            if self.has_checkpoint():
                stored = self.record()
                if differences := _differences(stored, record):
                    raise self.conflict(differences)
                record = msgspec.structs.replace(
                    record,
                    settings=stored.settings | record.settings,
                    versions=stored.versions,
                    steps=max(steps, stored.steps),
                    program=program and program.continuing(stored.program),
                )
            self._write(record)
            yield

    def begin(self, settings: dict[str, Any], steps: int) -> None:
        """Create the run, for training that will come later."""
        with self.training(settings, steps):
            pass

    def amend(self, settings: dict[str, Any]) -> None:
        """Record the run's settings in other words, which the caller has found to mean the same."""
        with self._locked():
            stored = self.record()
            self._write(msgspec.structs.replace(stored, format=storage.FORMAT, settings=stored.settings | settings))

    def _locked(self) -> Any:
        if self.record_file.exists() or (self.path / SWEEP_FILE).exists():
            self.record()  # another program's file of that name is refused
        elif self.path.is_file() or any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} exists and is not a run folder. Choose a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another process is training in {self.path}.") from error

    def _write(self, record: Record) -> None:
        content = msgspec.to_builtins(record)
        storage.write_json(self.record_file, {**content, "crc32": storage.checksum({}, content)})

    def steps_taken(self) -> int:
        return max((int(file.stem) for file in self.checkpoints()), default=0)

    def has_checkpoint(self) -> bool:
        return self.weights_file.exists() or bool(self.checkpoints())

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        files = [file for file in self.path.glob("checkpoints/*.safetensors") if file.stem.isdecimal()]
        return sorted(files, key=lambda file: int(file.stem))

    def save_checkpoint(self, step: int, tree: Tree, frozen: Tree = None) -> None:
        """Frozen weights are no part of a checkpoint. They are written once, beside them."""
        (self.path / "checkpoints").mkdir(exist_ok=True)
        if jax.tree.leaves(frozen) and not self._frozen_saved:
            storage.save(self.frozen_file, frozen)
            self._frozen_saved = True
        storage.save(self.path / "checkpoints" / f"{step}.safetensors", tree)
        for file in [*self.checkpoints()[:-KEPT_CHECKPOINTS], *self.path.rglob(f"{storage.PARTIAL}*")]:
            file.unlink()

    def restore_checkpoint(self, template: Tree, frozen: Tree = None) -> tuple[Tree, Tree]:
        """The last checkpoint and the frozen weights, in the shapes of those given."""
        if not (files := self.checkpoints()):
            raise InputError(f"{self.path} has weights but no checkpoint to resume from. Use another folder.")
        try:
            arrays, details = storage.load(files[-1])
        except InputError as error:
            raise InputError(f"{error} Move it away to resume from the one before.") from error
        if details["format"] == 1:
            arrays, held = _frozen_apart(arrays, template, frozen)
        else:
            held = storage.load(self.frozen_file)[0] if jax.tree.leaves(frozen) else {}
        return storage.from_arrays(arrays, template, files[-1]), storage.from_arrays(held, frozen, self.frozen_file)

    def history(self) -> list[Line]:
        """The logged lines, but for one that a kill cut short."""
        text = self.metrics_file.read_text("utf-8", "replace") if self.metrics_file.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1]]
        except ValueError as error:
            raise InputError(f"{self.metrics_file} is damaged. Move it away to go on with a new log.") from error

    def rewrite_history(self, lines: list[Line]) -> None:
        with storage.replacing(self.metrics_file) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")

    @contextmanager
    def logging(self, first_step: int) -> Iterator[Callable[[Line], None]]:
        """A function that appends one line, to metrics.jsonl and for TensorBoard."""
        board = Board(self.path / "tensorboard", first_step)

        def log(line: Line) -> None:
            with storage.writing(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)
            with storage.writing(board.folder):
                board.add(int(line["step"]), {name: value for name, value in line.items() if name != "step"})

        with closing(board):
            yield log


def _differences(stored: Record, new: Record) -> list[str]:
    old = stored.settings
    names = [name for name in new.settings if name in old or stored.format > 1]  # a later format records more
    changed = [name for name in names if old.get(name) != new.settings[name]]
    found = [f"{name} was {old.get(name)} and is now {new.settings[name]}" for name in changed]
    return found or (new.program.differences(stored.program) if new.program and stored.program else [])


def _without_masks(record: Record) -> Record:
    """Format 1 also recorded the shapes of labels and masks, and whether there are masks has since changed."""
    settings = dict(record.settings)
    for name in ("training_data", "validation_data"):
        if settings.get(name):
            fingerprint, shapes, *rest = settings[name]
            settings[name] = [fingerprint, [shape for shape in shapes if len(shape) > 1], *rest]
    return msgspec.structs.replace(record, settings=settings)


def _frozen_apart(arrays: dict[str, Any], template: Tree, frozen: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Format 1 kept frozen weights, and the optimizer's state for them, in every checkpoint."""
    expected = dict(zip(paths(template), jax.tree.leaves(template), strict=True))
    params = storage.within(arrays, "progress/params")
    # It also left whole-number metrics out of the log.
    totals = {name: np.float32(0) for name in expected if name.startswith("progress/totals/")}
    kept = {name: array for name, array in arrays.items() if name not in expected or expected[name].size}
    return totals | kept, {name: params[name] for name in paths(frozen) if name in params}
