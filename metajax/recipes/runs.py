"""Training a recipe into a folder, and opening that folder again."""

from os import PathLike
from typing import Any, NamedTuple

import jax

from metajax import storage
from metajax.data.catalogue import CATALOGUE
from metajax.errors import InputError
from metajax.recipes.method import Settings
from metajax.recipes.methods import method_named
from metajax.recipes.settings import SINUSOID, absolute, dataset, like, resolve, setup, tasks
from metajax.training.evaluate import Score, evaluate
from metajax.training.folder import RunFolder
from metajax.training.train import Run
from metajax.types import Batch, Episode, Learner, Tree

DERIVED = ("kind", "example_shape", "key", "log_every", "training_data", "validation_data")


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
        stored = {name: value for name, value in record["settings"].items() if name not in DERIVED}
        folder.require_same({name: like(stored[name], choices[name], name) for name in choices if name in stored})
        choices = {**stored, "steps": record["steps"], **choices}
    if not {"method", "data"} <= choices.keys():
        raise InputError("A new run needs a method and a data set. `metajax list` shows them.")
    settings = resolve(**choices)
    lasting = {name: value for name, value in settings.items() if name != "steps"}
    return setup(settings).train(folder=out, settings=lasting, max_minutes=max_minutes, progress_bar=progress_bar)


class Trained(NamedTuple):
    """A recipe's learner with its best weights, which come from outer step `step`."""

    learner: Learner
    params: Tree
    state: Tree
    settings: Settings
    step: int

    def evaluate(
        self,
        episodes: int = 1_000,
        *,
        data: str | None = None,
        split: str = "test",
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
        seed: int = 0,
    ) -> Score:
        """The score on the run's own kind of episode, but for what is given."""
        settings = self.settings
        ways, shots = (settings[name] if n is None else n for name, n in (("ways", ways), ("shots", shots)))
        if ways > settings["ways"] and method_named(settings["method"]).fixed_ways:
            raise InputError(f"The model has {settings['ways']} outputs, too few for {ways}-way episodes.")
        if split in ("val", "test") and settings["data"] != SINUSOID:
            _require_unseen(settings, data and absolute(data), split)
        source = tasks(settings, data or settings["data"], split, ways, shots, queries)
        return evaluate(self.learner, self.params, source, episodes, jax.random.key(seed), state=self.state)


def open_run(path: str | PathLike[str]) -> Trained:
    """The best weights of a folder that `train` wrote. It needs no data."""
    folder = RunFolder(path)
    settings = _recipe_record(folder)["settings"]
    if not folder.has_checkpoint():
        raise InputError(f"{folder.path} has no weights yet: its training has saved no step.")
    learner = method_named(settings["method"]).learner(settings)

    def untrained() -> Tree:
        count, regression = settings["ways"], settings["kind"] == "regression"
        labels = jax.numpy.zeros((count, 1)) if regression else jax.numpy.arange(count)
        batch = Batch(jax.numpy.zeros((count, *settings["example_shape"])), labels)
        params = learner.init(jax.random.key(0), Episode(batch, batch))
        return {"params": params, "state": learner.init_state and learner.init_state(params, Episode(batch, batch))}

    arrays, details = storage.load(folder.weights_file)
    stored = jax.device_put(storage.from_arrays(arrays, jax.eval_shape(untrained), folder.weights_file))
    return Trained(learner, stored["params"], stored["state"], settings, details["step"])


def _require_unseen(settings: Settings, other: str | None, split: str) -> None:
    """Held-out classes must still be held out, though a folder may be edited and benchmarks overlap."""
    own = settings["data"]
    if other is None:
        trained_on = settings.get("training_data", [None])[0]
        if trained_on not in (None, dataset(own, settings["size"]).train.fingerprint):
            raise InputError(
                f"{own} has changed since training, so its {split} classes may be ones that the run has seen. "
                "Train again, or name it as the data to score it all the same."
            )
    elif {own, other} <= CATALOGUE.keys() and CATALOGUE[own].source == CATALOGUE[other].source:
        seen = set(dataset(own, 0).train.names) & set(getattr(dataset(other, 0), split).names)
        if seen:
            raise InputError(f"Training on {own} has seen {len(seen)} of the {split} classes of {other}.")


def _recipe_record(folder: RunFolder) -> dict[str, Any]:
    record = folder.record()
    if not {"method", "kind"} <= record["settings"].keys():
        raise InputError(f"{folder.path} was trained by a script with its own learner, so use that script.")
    return record
