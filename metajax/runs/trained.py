"""A run folder as a model."""

import math
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from msgspec.structs import replace

from metajax.core import adapters, storage
from metajax.core.errors import InputError, require_at_least
from metajax.core.learner import Learner, given
from metajax.core.metrics import MSE
from metajax.core.sources import Tasks
from metajax.core.types import Batch, Episode, Tree
from metajax.data.inputs import preparation
from metajax.runs import seen
from metajax.runs.data import Data, absolute, open_for_run
from metajax.runs.record import read_spec
from metajax.runs.resolving import held_out_tasks
from metajax.runs.spec import Spec
from metajax.training.audit import Audit, audit
from metajax.training.evaluate import evaluate
from metajax.training.folder import RunFolder
from metajax.training.score import Score


class Trained(NamedTuple):
    """A spec's learner with its best weights, which come from outer step `step`."""

    learner: Learner
    params: Tree
    state: Tree
    spec: Spec
    step: int
    folder: Path | None = None

    @property
    def most_ways(self) -> float:
        """Infinite, unless the model has one output for each way."""
        return self.spec.episodes.ways if self.spec.method.fixed_ways else math.inf

    def inductive(self) -> "Trained":
        """With the support set's statistics, if the run is transductive and so needs a batch of queries."""
        if self.spec.environments:
            raise InputError(
                f"{self.spec.method.name} has learned to act in {self.spec.source.name}, and takes no examples."
            )
        if not self.learner.transductive:
            return self
        spec = replace(self.spec, method=self.spec.method.inductive())
        if (learner := spec.learner()).transductive:
            raise InputError(f"{spec.method.name} lets queries inform each other, so it cannot answer one at a time.")
        return self._replace(learner=learner, spec=spec)

    def evaluate(self, episodes: int = 1_000, *, seed: int = 0, **choices: Any) -> Score:
        """The score on `tasks(**choices)`. A table's error is in the square of its target's own unit."""
        tasks = self.tasks(**choices)
        return self.in_own_units(
            evaluate(self.learner, self.params, tasks, episodes, jax.random.key(seed), state=self.state)
        )

    def audit(self, data: str | None = None) -> Audit:
        """Check the learner, its training episodes and its data's splits. `data` says where that has moved to."""
        opened, episodes = self._own_data(data), self.spec.episodes
        tasks = opened.tasks("train", episodes.ways, episodes.shots, episodes.queries)
        return audit(self.learner, tasks, self.params, state=self.state, splits=opened.splits)

    def in_own_units(self, score: Score) -> Score:
        inputs = self.spec.contents.inputs
        if isinstance(inputs, preparation.Rows) and score.meaning.measure is MSE.measure:
            return score._replace(values=score.values * inputs.deviation[-1] ** 2)
        return score

    def tasks(
        self,
        data: str | None = None,
        split: str = "test",
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
        new_classes: bool = False,
        concentration: float | None = None,
        absent: int | None = None,
    ) -> Tasks:
        """The run's own kind of episode, except for what is given.

        Classes of other `data` that the run has trained on are refused. `new_classes` declares that classes with
        the same names as those are different ones. `concentration` and `absent` are those of `unequal_episodes`.
        """
        shares = given(concentration=concentration, absent=absent)
        if (ways is not None or shares) and self.spec.regression:
            raise InputError("The run is a regression, whose episodes have no ways.")
        if self.spec.environments and (ways or shots or queries):
            raise InputError(f"{self.spec.source.name} is an environment, whose tasks have no ways, shots or queries.")
        require_at_least(2, ways=ways)
        ways, shots = ways or self.spec.episodes.ways, self.spec.episodes.shots if shots is None else shots
        if ways > self.most_ways:
            raise InputError(f"The model has {self.most_ways} outputs, too few for {ways}-way episodes.")
        opened = self._own_data(None) if data is None else open_for_run(self.spec, absolute(data))
        if opened.splits and data is not None:
            own = opened.fingerprint == self.spec.contents.fingerprint
            if not own and (trained_on := self._seen()):
                trained_on.require_none_of(getattr(opened.splits, split), f"the {split} classes of {data}", new_classes)
        return held_out_tasks(self.spec, self.learner, opened, split, ways, shots, queries, **shares)

    def _own_data(self, name: str | None) -> Data:
        opened = open_for_run(self.spec if name is None else self.spec.at(absolute(name)))
        if opened.fingerprint != self.spec.contents.fingerprint:
            raise InputError(
                f"{opened.source.name} has changed since training, so its held-out classes may be ones that the run "
                "has seen. Train again, or name it with --data to score it as other data."
            )
        return opened

    def _seen(self) -> seen.Seen | None:
        """A folder of format 1, or one that a script trained, has no record. Its data may still tell."""
        if self.folder and (self.folder / seen.FILE).exists():
            return seen.Seen.load(self.folder)
        try:
            splits = self._own_data(None).splits
        except InputError as error:
            warnings.warn(f"The run's training classes are unknown, and may be among these. {error}", stacklevel=3)
            return None
        return seen.Seen.of(splits.train) if splits else None


def open_run(path: str | PathLike[str]) -> Trained:
    """The best weights of a folder that `train` wrote. It needs no data. Its spec has the steps that were taken."""
    folder = RunFolder(path)
    spec = read_spec(folder)
    if not folder.has_checkpoint():
        raise InputError(f"{folder.path} has no weights yet: its training has saved no step.")
    arrays, details = storage.load(folder.weights_file)
    spec = spec.with_steps(folder.steps_taken() or spec.outer.steps)
    return restored(spec, arrays, folder.weights_file, details["step"])._replace(folder=folder.path)


def restored(spec: Spec, arrays: dict[str, Any], source: Path, step: int = 0) -> Trained:
    """A spec's learner, with the stored arrays of its params and state."""
    learner, count = spec.learner(), spec.episodes.ways

    def untrained() -> Tree:
        if spec.environments:
            return {
                "params": learner.init(jax.random.key(0), spec.environments.sample(jax.random.key(0))),
                "state": None,
            }
        x = jnp.asarray(spec.examples(count))
        batch = Batch(x, jnp.zeros((count, 1))) if spec.regression else Batch(x, jnp.arange(count), ways=count)
        params = learner.init(jax.random.key(0), Episode(batch, batch))
        return {"params": params, "state": learner.init_state and learner.init_state(params, Episode(batch, batch))}

    stored = whole(spec, arrays, jax.eval_shape(untrained), source)
    return Trained(learner, stored["params"], stored["state"], spec, step)


def whole(spec: Spec, arrays: dict[str, Any], template: Tree, source: Path) -> Tree:
    """A stored tree, with the weights of the run's backbone back in their places."""
    tree = storage.from_arrays(arrays, template, source)
    return jax.device_put(adapters.with_pretrained(tree, spec.backbone.weights) if spec.backbone else tree)
