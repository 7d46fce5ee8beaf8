"""Training a recipe into a folder, and opening that folder again."""

import math
import time
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax

from metajax.core import storage
from metajax.data.benchmarks.catalogue import CATALOGUE
from metajax.data.benchmarks.catalogue import load
from metajax.core.errors import InputError
from metajax.runs.data import ROLES
from metajax.runs.data import Data
from metajax.runs.data import absolute
from metajax.runs.data import open_for_run
from metajax.runs.method import REGRESSION
from metajax.runs.method import Settings
from metajax.runs.methods import method_named
from metajax.runs.settings import DERIVED
from metajax.runs.settings import held_out_tasks
from metajax.runs.settings import lasting
from metajax.runs.settings import like
from metajax.runs.settings import missing_pretraining
from metajax.runs.settings import resolve
from metajax.runs.settings import setup
from metajax.training.audit import Audit
from metajax.training.audit import audit
from metajax.training.score import Score
from metajax.training.evaluate import evaluate
from metajax.training.folder import RunFolder
from metajax.training.train import Run
from metajax.core.types import Batch
from metajax.core.types import Episode
from metajax.core.learner import Learner
from metajax.core.sources import Tasks
from metajax.core.types import Tree

NOT_CHOICES = (*DERIVED, "key", "log_every", "training_data", "validation_data")
SHARED_WITH_PRETRAINING = (*ROLES, "data", "size", "seed", "model", "width", "bfloat16", "ways", "validation_episodes")


def train(
    out: str | PathLike[str],
    method: str | None = None,
    data: str | None = None,
    *,
    max_minutes: float | None = None,
    progress_bar: bool | None = None,
    **choices: Any,
) -> Run:
    """Train `method` on `data` in the folder `out`. A run that is there supplies what is not chosen."""
    folder = RunFolder(out)
    choices = {
        name: value
        for name, value in {"method": method, "data": data and absolute(data), **choices}.items()
        if value is not None
    }
    if folder.has_checkpoint():
        record = _recipe_record(folder)
        stored = {name: value for name, value in record["settings"].items() if name not in NOT_CHOICES}
        folder.require_same({name: like(stored[name], choices[name], name) for name in choices if name in stored})
        choices = {**stored, "steps": record["steps"], **choices}
    if not {"method", "data"} <= choices.keys():
        raise InputError("A new run needs a method and a data set. `metajax list` shows them.")
    began, settings = time.monotonic(), resolve(**choices)
    if first_method := missing_pretraining(settings):
        first = resolve(first_method, **{name: choices[name] for name in SHARED_WITH_PRETRAINING if name in choices})
        first["steps"] = min(first["steps"], settings["steps"] if "steps" in choices else math.inf)
        choices["pretrained"] = f"{folder.path.resolve()}-pretrained"
        options = {"max_minutes": max_minutes, "progress_bar": progress_bar}
        run = setup(first).train(folder=choices["pretrained"], settings=lasting(first), **options)
        if run.step < first["steps"]:
            return run
        settings = resolve(**choices)
    left = None if max_minutes is None else max_minutes - (time.monotonic() - began) / 60
    return setup(settings).train(folder=out, settings=lasting(settings), max_minutes=left, progress_bar=progress_bar)


class Trained(NamedTuple):
    """A recipe's learner with its best weights, which come from outer step `step`."""

    learner: Learner
    params: Tree
    state: Tree
    settings: Settings
    step: int

    @property
    def most_ways(self) -> float:
        """Infinite, unless the model has one output for each way."""
        return self.settings["ways"] if method_named(self.settings["method"]).fixed_ways else math.inf

    def inductive(self) -> "Trained":
        """With the support set's statistics, if the run is transductive and so needs a batch of queries."""
        if self.settings["norm"] != "transductive":
            return self
        settings = {**self.settings, "norm": "support"}
        return self._replace(learner=method_named(settings["method"]).learner(settings), settings=settings)

    def evaluate(self, episodes: int = 1_000, *, seed: int = 0, **choices: Any) -> Score:
        """The score on `tasks(**choices)`. A table's error is in the square of its target's own unit."""
        score = evaluate(
            self.learner, self.params, self.tasks(**choices), episodes, jax.random.key(seed), state=self.state
        )
        return self.in_own_units(score)

    def audit(self) -> Audit:
        """Check the learner, its training episodes and its data's splits."""
        data = open_for_run(self.settings["data"], self.settings)
        tasks = data.tasks("train", self.settings["ways"], self.settings["shots"], self.settings["queries"])
        return audit(self.learner, tasks, self.params, state=self.state, splits=data.splits)

    def in_own_units(self, score: Score) -> Score:
        scaled = score.metric == "mse" and "scaling" in self.settings
        return score._replace(values=score.values * self.settings["scaling"][1][-1] ** 2) if scaled else score

    def tasks(
        self,
        data: str | None = None,
        split: str = "test",
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
    ) -> Tasks:
        """The run's own kind of episode, but for what is given."""
        settings = self.settings
        ways, shots = (settings[name] if n is None else n for name, n in (("ways", ways), ("shots", shots)))
        if ways > self.most_ways:
            raise InputError(f"The model has {settings['ways']} outputs, too few for {ways}-way episodes.")
        opened = open_for_run(data or settings["data"], settings)
        if split in ("val", "test"):
            _require_unseen(settings, opened, split, named=data is not None)
        return held_out_tasks(settings, opened, split, ways, shots, queries)


def open_run(path: str | PathLike[str]) -> Trained:
    """The best weights of a folder that `train` wrote. It needs no data."""
    folder = RunFolder(path)
    settings = _recipe_record(folder)["settings"]
    if not folder.has_checkpoint():
        raise InputError(f"{folder.path} has no weights yet: its training has saved no step.")
    arrays, details = storage.load(folder.weights_file)
    return restored(settings, arrays, folder.weights_file, details["step"])


def restored(settings: Settings, arrays: dict[str, Any], source: Path, step: int = 0) -> Trained:
    """A recipe's learner, with the stored arrays of its params and state."""
    learner = method_named(settings["method"]).learner({**settings, "pretrained": ""})  # that run is not needed now

    def untrained() -> Tree:
        count, regression = settings["ways"], settings["kind"] == REGRESSION
        labels = jax.numpy.zeros((count, 1)) if regression else jax.numpy.arange(count)
        batch = Batch(jax.numpy.zeros((count, *settings["example_shape"])), labels, ways=None if regression else count)
        params = learner.init(jax.random.key(0), Episode(batch, batch))
        return {"params": params, "state": learner.init_state and learner.init_state(params, Episode(batch, batch))}

    stored = jax.device_put(storage.from_arrays(arrays, jax.eval_shape(untrained), source))
    return Trained(learner, stored["params"], stored["state"], settings, step)


def _require_unseen(settings: Settings, data: Data, split: str, named: bool) -> None:
    """Held-out classes must still be held out, though a folder may be edited and benchmarks overlap."""
    own, other = settings["data"], data.name
    if data.splits is None:
        return
    if not named:
        trained_on = settings.get("training_data", [None])[0]
        if trained_on and not trained_on.startswith(data.splits.train.fingerprint):
            raise InputError(
                f"{own} has changed since training, so its {split} classes may be ones that the run has seen. "
                "Train again, or name it as the data to score it all the same."
            )
        return
    same_images = {own, other} <= CATALOGUE.keys() and CATALOGUE[own].source == CATALOGUE[other].source
    if same_images and (seen := set(load(own).train.names) & set(getattr(data.splits, split).names)):
        raise InputError(f"Training on {own} has seen {len(seen)} of the {split} classes of {other}.")


def _recipe_record(folder: RunFolder) -> dict[str, Any]:
    record = folder.record()
    if not {"method", "kind"} <= record["settings"].keys():
        raise InputError(f"{folder.path} was trained by a script with its own learner, so use that script.")
    return record
