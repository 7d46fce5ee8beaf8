"""Several runs on the same episodes."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from msgspec.structs import replace

from metajax.core import batches
from metajax.core.errors import InputError
from metajax.core.learner import Learner, given
from metajax.core.metrics import MSE, OfBatch, decimals
from metajax.methods.metric.heads import unit
from metajax.methods.metric.metric_based import PIXELS
from metajax.methods.metric.protonet import protonet
from metajax.runs.spec import Spec
from metajax.runs.sweeping import folders_in
from metajax.runs.trained import Trained, open_run
from metajax.training.evaluate import evaluate
from metajax.training.grid import stored_grid
from metajax.training.score import Score

DIRECTIONS = PIXELS._replace(apply=lambda weights, z: unit(z))
SUPPORT_MEAN = Learner(
    init=lambda key, episode: {},
    adapt=lambda _, support, key: batches.masked_mean(support.y[:, 0], support.mask),
    predict=lambda mean, x: jnp.full((len(x), 1), mean),
    score=MSE,
)


class Compared(NamedTuple):
    """Runs that differ only in their seed, or the baseline."""

    name: str
    scores: list[Score]  # one for each seed
    difference: Score  # from the first entry, episode by episode
    spec: Spec | None = None  # without its seed and paths; the baseline has none

    @property
    def score(self) -> Score:
        return _mean(self.scores)

    @property
    def seed_deviation(self) -> float | None:
        """The intervals cover the choice of episodes only. This is the spread over trainings."""
        return float(np.std([score.mean for score in self.scores], ddof=1)) if len(self.scores) > 1 else None


def compare(
    runs: Sequence[str | PathLike[str]], episodes: int = 1_000, seed: int = 0, **choices: Any
) -> list[Compared]:
    """Score run folders on the first one's kind of episode, except for `choices`, as in `Trained.tasks`.

    The folder of a sweep stands for all its runs.

    The last entry has learned nothing: the nearest centroid of the raw inputs, or the support set's mean target.
    Over a backbone, it is that of the frozen backbone's embeddings. Reinforcement learning has no such entry.
    """
    names = {folder: name for path in runs for folder, name in _folders(path).items()}
    trained = {path: open_run(path) for path in names}
    first, *_ = trained.values()
    usual = first.spec.episodes
    sizes = (
        {} if first.spec.environments else given(ways=None if first.spec.regression else usual.ways, shots=usual.shots)
    )
    choices = sizes | given(**choices)
    for path, run in trained.items():
        ours, theirs = run.spec.contents, first.spec.contents
        if ours.inputs != theirs.inputs or (ours.fingerprint != theirs.fingerprint and "data" not in choices):
            raise InputError(
                f"{path} and {runs[0]} differ in their data or its size, so they cannot see the same episodes."
            )
        if run.learner.transductive:
            choices.setdefault("queries", run.spec.episodes.queries)
    key, groups = jax.random.key(seed), list[tuple[str, Spec, dict[int, Score]]]()
    for path, run in trained.items():
        spec, own_seed = run.spec.identity(seed=False), run.spec.outer.seed
        # A copy of a run is no further sample.
        seeds = next((seeds for _, other, seeds in groups if other == spec and own_seed not in seeds), None)
        if seeds is None:
            groups.append((path, spec, seeds := {}))
        seeds[own_seed] = run.evaluate(episodes, seed=seed, **choices)
    entries = [(path, list(seeds.values())) for path, _, seeds in groups]
    if not first.spec.environments:
        entries.append(_baseline(first, episodes, key, choices))
    specs, reference = {path: spec for path, spec, _ in groups}, _mean(entries[0][1])
    return [
        Compared(names.get(path, path), scores, _mean(scores).minus(reference), specs.get(path))
        for path, scores in entries
    ]


def _baseline(first: Trained, episodes: int, key: jax.Array, choices: dict[str, Any]) -> tuple[str, list[Score]]:
    name, baseline = ("support mean", SUPPORT_MEAN) if first.spec.regression else ("nearest centroid", protonet(PIXELS))
    if not isinstance(first.learner.score, OfBatch):  # which may be a loss that only its own outputs suit
        baseline = baseline._replace(score=first.learner.score, transductive=False)
    if first.spec.backbone and first.spec.model:
        first = first._replace(spec=replace(first.spec, model=replace(first.spec.model, tune="frozen")))
        name, baseline = "frozen backbone", protonet(DIRECTIONS)._replace(score=baseline.score)
    score = evaluate(baseline, {"embedding": {}, "head": {}}, first.tasks(**choices), episodes, key)
    return name, [first.in_own_units(score)]


def as_rows(entries: Sequence[Compared]) -> list[list[str | float]]:
    """A header and a row for each entry. Accuracy is in percent."""
    first = entries[0].score
    metric, (unit, digits) = first.metric, (100, 2) if first.meaning.percent else (1, decimals(first.mean, 4))
    rows: list[list[Any]] = [["run", "seeds", metric, "ci95", "seed sd", "difference", "paired ci95", "queries"]]
    for entry in entries:
        score, difference = entry.score, entry.difference
        figures = score.mean, score.ci95, entry.seed_deviation, difference.mean, difference.ci95
        cells = ["" if figure is None else round(unit * figure, digits) for figure in figures]
        rows.append([entry.name, len(entry.scores), *cells, "transductive" if score.transductive else "inductive"])
    return rows


def _folders(path: str | PathLike[str]) -> dict[str, str]:
    """The run folders that a path stands for, each with the name of its row."""
    if not (grid := stored_grid(path)):
        return {str(path): str(path)}
    saved = {point: folder for point, folder in folders_in(path).items() if folder.has_checkpoint()}
    if not saved:
        raise InputError(f"{path} has no weights yet: none of its runs has saved a step.")
    return {
        str(folder.path): str(path) + f" {grid.setting}={rate}" * bool(grid.rates)
        for (_, rate), folder in saved.items()
    }


def _mean(scores: list[Score]) -> Score:
    return scores[0]._replace(values=np.mean([score.values for score in scores], 0))
