"""What a run remembers beside its progress: the log, the best weights, and their copies on disk."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from metajax.core import storage
from metajax.core.types import Tree
from metajax.training import hosts
from metajax.training.evaluate import Score
from metajax.training.folder import Line, RunFolder
from metajax.training.step import Progress

SAVE_SECONDS = 15  # between checkpoints, or more if they would take over SAVE_SHARE of the time
SAVE_SHARE = 0.02


class Best(NamedTuple):
    """The weights that scored highest on validation. Step 0 means that none have been scored."""

    step: Any
    merit: Any
    params: Tree
    state: Tree


class Journal:
    """Only validations on the fixed schedule are checkpointed, so where a run paused leaves no trace."""

    def __init__(
        self,
        folder: RunFolder | None,
        validate: Callable[[Tree, Tree], Score] | None,
        log_every: int,
        validate_every: int,
    ) -> None:
        self.folder, self._validate = folder, validate
        self._log_every, self._validate_every = log_every, validate_every
        self.history: list[Line] = []
        self._write: Callable[[Line], None] = lambda line: None
        self._began = time.monotonic()
        self._next_save = self._began + SAVE_SECONDS

    @property
    def seconds(self) -> float:
        """Spent on the run, over all its sittings."""
        return time.monotonic() - self._began

    @contextmanager
    def opened(self, progress: Progress, settings: dict[str, Any], steps: int) -> Iterator[Progress]:
        """The progress to go on from: the folder's last checkpoint, if there is one."""
        self._best = Best(np.array(0), np.array(-np.inf), progress.params, progress.state)
        if self.folder is None:
            yield self._shared(progress)
            return
        with self.folder.training(settings, steps):
            if self.folder.has_checkpoint():
                stored = self.folder.restore_checkpoint(self._checkpoint(progress))
                progress, self._best = stored["progress"], stored["best"]
                self._began -= float(stored["seconds"])
                print(f"resuming from step {progress.step}", file=sys.stderr)
            step = int(progress.step)
            self.history = [line for line in self.folder.history() if line["step"] <= step and self._scheduled(line)]
            self.folder.rewrite_history(self.history)
            with self.folder.logging(step + 1) as self._write:
                yield self._shared(progress)

    def _shared(self, progress: Progress) -> Progress:
        progress, self._best = hosts.from_first((progress, self._best))
        return progress

    def next_entry(self, step: int) -> int:
        """The next step at which there is something to record."""
        periods = (self._log_every, self._validate_every) if self._validate else (self._log_every,)
        return min(step + period - step % period for period in periods)

    def record(self, progress: Progress) -> Progress:
        """Log, validate and save, if any of them is due."""
        step = int(progress.step)
        if step % self._log_every == 0:
            self._log_totals(progress)
            progress = progress._replace(totals=jax.tree.map(lambda _: np.float32(0), progress.totals))
        if step % self._validate_every == 0:
            self._best = self._better(progress)
        if time.monotonic() > self._next_save:
            self.save(progress)
        return progress

    def close(self, progress: Progress, validate: bool) -> Best:
        """Save, and return the weights to use. If `validate`, the last step competes wherever it falls."""
        step = int(progress.step)
        if step == 0:
            return self._chosen(self._best, progress)
        if step % self._log_every:
            self._log_totals(progress)
        best = self.save(progress)
        if validate and self._validate and step % self._validate_every:
            best = self._better(progress)
            self._export(best)
        if self.folder:
            from metajax.training.curves import learning_curves

            with storage.replacing(self.folder.path / "curves.png") as partial:
                learning_curves(self.history).savefig(partial)
        return best

    def save(self, progress: Progress) -> Best:
        began, chosen = time.monotonic(), self._chosen(self._best, progress)
        if self.folder:
            self.folder.save_checkpoint(int(progress.step), self._checkpoint(progress))
        self._export(chosen)
        self._next_save = began + max(SAVE_SECONDS, (time.monotonic() - began) / SAVE_SHARE)
        return chosen

    def _checkpoint(self, progress: Progress) -> Tree:
        return {"progress": progress, "best": self._best, "seconds": np.array(self.seconds)}

    def _chosen(self, best: Best, progress: Progress) -> Best:
        return best if best.step else Best(progress.step, best.merit, progress.params, progress.state)

    def _export(self, best: Best) -> None:
        if self.folder:
            storage.save(self.folder.weights_file, {"params": best.params, "state": best.state}, step=int(best.step))

    def _better(self, progress: Progress) -> Best:
        if self._validate is None:
            return self._best
        score = self._validate(progress.params, progress.state)
        self._log({"step": int(progress.step), f"val_{score.metric}": score.mean})
        if score.merit < self._best.merit:
            return self._best
        return Best(np.array(int(progress.step)), np.array(score.merit), progress.params, progress.state)

    def _log_totals(self, progress: Progress) -> None:
        step = int(progress.step)
        count = (step - 1) % self._log_every + 1
        means = {name: float(total) / count for name, total in jax.device_get(progress.totals).items()}
        self._log({"step": step, **means, "seconds": round(self.seconds, 3)})

    def _log(self, line: Line) -> None:
        self.history.append(line)
        self._write(line)

    def _scheduled(self, line: Line) -> bool:
        return line["step"] % (self._log_every if "loss" in line else self._validate_every) == 0
