"""What a run remembers beside its progress: the log, the best weights, and their copies on disk."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from metajax.core import adapters, storage
from metajax.core.types import Metrics, Tree
from metajax.training import hosts
from metajax.training.callbacks import Callback, Event, StopTraining
from metajax.training.folder import Line, RunFolder
from metajax.training.program import Program
from metajax.training.score import Score
from metajax.training.trainer import Progress

SAVE_SECONDS = 15  # between checkpoints, or more if they would take over SAVE_SHARE of the time
SAVE_SHARE = 0.02
# The fields of `Progress` that a checkpoint holds, by their names there.
STORED = {"params": "learned", "optimizer": "opt_state"} | {
    name: name for name in ("step", "state", "carry", "sampler")
}


class Best(NamedTuple):
    """The weights that scored highest on validation. Step 0 means that none have been scored."""

    step: Any
    merit: Any  # the score, signed so that higher is better. Checkpoints store it under this name
    params: Tree  # as in `Progress.learned`
    state: Tree


class Journal:
    """Only validations on the fixed schedule are checkpointed, so where a run paused leaves no trace."""

    def __init__(
        self,
        folder: RunFolder | None,
        validate: Callable[[Tree, Tree], Score] | None,
        log_every: int,
        validate_every: int,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.folder, self._validate, self._callbacks = folder, validate, callbacks
        self._log_every, self._validate_every = log_every, validate_every
        self.history: list[Line] = []
        self.totals: Metrics = {}  # sums of the metrics since they were last logged
        self.stopped = False  # by a callback
        self._write: Callable[[Line], None] = lambda line: None
        self._began = time.monotonic()
        self._next_save = self._began + SAVE_SECONDS

    @property
    def seconds(self) -> float:
        """Spent on the run, over all its sittings."""
        return time.monotonic() - self._began

    @contextmanager
    def opened(
        self, progress: Progress, totals: Metrics, settings: dict[str, Any], steps: int, program: Program | None
    ) -> Iterator[Progress]:
        """The progress to go on from: the folder's last checkpoint, if there is one."""
        self._best, self.totals = Best(np.array(0), np.array(-np.inf), progress.learned, progress.state), totals
        if self.folder is None:
            yield self._shared(progress)
            return
        with self.folder.training(settings, steps, program):
            if self.folder.has_checkpoint():
                progress = self._restored(self.folder, progress)
                print(f"resuming from step {progress.step}", file=sys.stderr)
            step = int(progress.step)
            self.history = [line for line in self.folder.history() if line["step"] <= step and self._scheduled(line)]
            self.folder.rewrite_history(self.history)
            with self.folder.logging(step + 1) as self._write:
                yield self._shared(progress)

    def next_entry(self, step: int) -> int:
        """The next step at which there is something to record."""
        periods = (self._log_every, self._validate_every) if self._validate else (self._log_every,)
        return min(step + period - step % period for period in periods)

    def record(self, progress: Progress) -> None:
        """Log, validate and save, if any of them is due."""
        step, logged = int(progress.step), len(self.history)
        if step % self._log_every == 0:
            self._log_totals(progress)
            self.totals = jax.tree.map(lambda _: np.float32(0), self.totals)
        if step % self._validate_every == 0:
            self._best = self._better(progress)
        if time.monotonic() > self._next_save:
            self.save(progress)
        self._call_back(self.history[logged:], progress, self._best)

    def close(self, progress: Progress, validate: bool) -> Best:
        """Save, and return the weights to use. If `validate`, the last step competes wherever it falls."""
        step, logged = int(progress.step), len(self.history)
        if step == 0:
            return self._chosen(self._best, progress)
        if step % self._log_every:
            self._log_totals(progress)
        best = self.save(progress)
        if validate and self._validate and step % self._validate_every:
            best = self._better(progress)
            self._export(best, progress)
        if self.folder:
            from metajax.training.curves import learning_curves

            with storage.replacing(self.folder.path / "curves.png") as partial:
                learning_curves(self.history).savefig(partial)
        if validate:
            self._call_back(self.history[logged:], progress, best)
        return best

    def save(self, progress: Progress) -> Best:
        began, chosen = time.monotonic(), self._chosen(self._best, progress)
        if self.folder:
            self.folder.save_checkpoint(int(progress.step), self._checkpoint(progress), progress.frozen)
        self._export(chosen, progress)
        self._next_save = began + max(SAVE_SECONDS, (time.monotonic() - began) / SAVE_SHARE)
        return chosen

    def _shared(self, progress: Progress) -> Progress:
        progress, self._best, self.totals = hosts.from_first((progress, self._best, self.totals))
        return progress

    def _checkpoint(self, progress: Progress) -> Tree:
        moving = {stored: getattr(progress, name) for stored, name in STORED.items()}
        return {"progress": {**moving, "totals": self.totals}, "best": self._best, "seconds": np.array(self.seconds)}

    def _restored(self, folder: RunFolder, fresh: Progress) -> Progress:
        checkpoint, frozen = folder.restore_checkpoint(self._checkpoint(fresh), fresh.frozen)
        self._best, self.totals = checkpoint["best"], checkpoint["progress"]["totals"]
        self._began -= float(checkpoint["seconds"])
        return fresh._replace(
            frozen=frozen, **{name: checkpoint["progress"][stored] for stored, name in STORED.items()}
        )

    def _chosen(self, best: Best, progress: Progress) -> Best:
        return best if best.step else Best(progress.step, best.merit, progress.learned, progress.state)

    def _export(self, best: Best, progress: Progress) -> None:
        if self.folder:
            weights = {"params": adapters.fill(best.params, progress.frozen), "state": best.state}
            storage.save(self.folder.weights_file, weights, step=int(best.step))

    def _better(self, progress: Progress) -> Best:
        if self._validate is None:
            return self._best
        score = self._validate(progress.params, progress.state)
        self._log({"step": int(progress.step), f"val_{score.metric}": score.mean})
        merit = score.mean if score.higher_is_better else -score.mean
        if merit < self._best.merit:
            return self._best
        return Best(np.array(int(progress.step)), np.array(merit), progress.learned, progress.state)

    def _call_back(self, lines: list[Line], progress: Progress, best: Best) -> None:
        for line, callback in itertools.product(lines, self._callbacks if hosts.is_first() else ()):
            metrics = {name: value for name, value in line.items() if name != "step"}
            try:
                callback(Event(int(line["step"]), metrics, progress, self._since(best)))
            except StopTraining:
                self.stopped = True

    def _since(self, best: Best) -> int | None:
        """Validations after the first that scored as well as the best. A tie is kept, but is no improvement."""
        scores = {line["step"]: {**line, "step": 0} for line in self.history if _is_validation(line)}
        if not (best.step and int(best.step) in scores):
            return 0 if self._validate else None
        return len(scores) - 1 - list(scores.values()).index(scores[int(best.step)])

    def _log_totals(self, progress: Progress) -> None:
        step = int(progress.step)
        count = (step - 1) % self._log_every + 1
        means = {name: float(total) / count for name, total in jax.device_get(self.totals).items()}
        self._log({"step": step, **means, "seconds": round(self.seconds, 3)})

    def _log(self, line: Line) -> None:
        self.history.append(line)
        self._write(line)

    def _scheduled(self, line: Line) -> bool:
        return line["step"] % (self._validate_every if _is_validation(line) else self._log_every) == 0


def _is_validation(line: Line) -> bool:
    return "loss" not in line
