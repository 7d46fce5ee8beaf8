"""A run on disk: its settings, checkpoints, logs and best weights."""

import functools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from metajax.core import storage
from metajax.core.adapters import paths
from metajax.core.errors import InputError
from metajax.core.types import Tree

PACKAGES = ("metajax", "jax", "flax", "optax", "numpy")
KEPT_CHECKPOINTS = 2
Line = dict[str, float]  # of metrics.jsonl: a step and its figures


def versions() -> dict[str, str]:
    return {package: version(package) for package in PACKAGES}


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.record_file, self.weights_file = self.path / "run.json", self.path / "best.safetensors"
        self.metrics_file, self.frozen_file = self.path / "metrics.jsonl", self.path / "frozen.safetensors"
        self._frozen_saved = False

    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        if not self.record_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.record_file.name}.")
        try:
            record = json.loads(self.record_file.read_bytes())
            found, _ = record["format"], record["settings"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.record_file} is damaged ({error!r}).") from error
        storage.check_format(found, self.record_file)
        return record

    def require_same(self, settings: dict[str, Any]) -> None:
        """Refuse to continue a run under other settings."""
        stored, settings = self.record()["settings"], json.loads(json.dumps(settings))
        changes = [
            f"{name} was {stored.get(name)} and is now {value}"
            for name, value in settings.items()
            if stored.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Use the same settings to resume it, or another folder."
            )

    @contextmanager
    def training(self, settings: dict[str, Any], steps: int) -> Iterator[None]:
        """Create the run, or check that it is the same one, and keep other processes out of it."""
        if not self.record_file.exists() and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} exists and is not a run folder. Choose a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another process is training in {self.path}.") from error
        with lock:
            record = {"format": storage.FORMAT, "settings": settings, "versions": versions(), "steps": steps}
            if self.has_checkpoint():
                self.require_same(settings)
                record = {**self.record(), "steps": max(steps, self.record()["steps"])}
            storage.write_json(self.record_file, record)
            yield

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
    def logging(self, first_step: int) -> Iterator[Any]:
        """A function that appends one line, to metrics.jsonl and for TensorBoard."""
        with ExitStack() as stack:
            file = stack.enter_context(self.metrics_file.open("a", encoding="utf-8"))

            @functools.cache
            def board() -> Any:
                from tensorboardX import SummaryWriter  # up to two seconds, which the first step need not wait for

                folder = str(self.path.resolve() / "tensorboard")
                return stack.enter_context(SummaryWriter(folder, purge_step=first_step, flush_secs=10))

            def log(line: Line) -> None:
                print(json.dumps(line), file=file, flush=True)
                for name in line.keys() - {"step"}:
                    board().add_scalar(name, line[name], line["step"])

            yield log


def _frozen_apart(arrays: dict[str, Any], template: Tree, frozen: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Format 1 kept frozen weights, and the optimizer's state for them, in every checkpoint."""
    expected = dict(zip(paths(template), jax.tree.leaves(template), strict=True))
    params = storage.within(arrays, "progress/params")
    # It also left whole-number metrics out of the log.
    totals = {name: np.float32(0) for name in expected if name.startswith("progress/totals/")}
    kept = {name: array for name, array in arrays.items() if name not in expected or expected[name].size}
    return totals | kept, {name: params[name] for name in paths(frozen) if name in params}
