"""Several runs on the same episodes."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax.core import batches
from metajax.core.errors import InputError
from metajax.core.metrics import MSE
from metajax.methods.metric.metric_based import PIXELS
from metajax.methods.metric.protonet import protonet
from metajax.runs.method import REGRESSION
from metajax.runs.trained import Trained
from metajax.runs.trained import open_run
from metajax.training.score import Score
from metajax.training.evaluate import evaluate
from metajax.core.learner import Learner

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
    """Score run folders on the first one's kind of episode, but for `choices`, as in `Trained.tasks`.

    The last entry has learned nothing: the nearest centroid of the raw inputs, or the support set's mean target.
    """
    trained = {str(path): open_run(path) for path in runs}
    first, *_ = trained.values()
    choices = {name: value for name, value in choices.items() if value is not None}
    choices = {name: first.settings[name] for name in ("ways", "shots")} | choices
    for path, run in trained.items():
        for name in {"data", "example_shape", "features", "scaling", "group"} - choices.keys():
            if run.settings.get(name) != first.settings.get(name):
                raise InputError(f"{path} and {runs[0]} differ in {name}, so they cannot see the same episodes.")
        if run.learner.transductive:
            choices.setdefault("queries", run.settings["queries"])
    key, groups = jax.random.key(seed), dict[str, tuple[str, dict[int, Score]]]()
    for path, run in trained.items():
        seeds = groups.setdefault(_without_seed(run), (path, {}))[1]
        if run.settings["seed"] in seeds:  # a copy, or the same seed stopped elsewhere, is no further sample
            seeds = groups.setdefault(path, (path, {}))[1]
        seeds[run.settings["seed"]] = run.evaluate(episodes, seed=seed, **choices)
    entries = [(name, list(seeds.values())) for name, seeds in groups.values()]
    name, baseline = (
        ("support mean", SUPPORT_MEAN)
        if first.settings["kind"] == REGRESSION
        else ("nearest centroid", protonet(PIXELS))
    )
    score = evaluate(baseline, {"embedding": {}, "head": {}}, first.tasks(**choices), episodes, key)
    entries.append((name, [first.in_own_units(score)]))
    return [Compared(name, scores, _mean(scores).minus(_mean(entries[0][1]))) for name, scores in entries]


def as_rows(entries: Sequence[Compared]) -> list[list[str | float]]:
    """A header and a row for each entry. Accuracy is in percent."""
    metric = entries[0].score.metric
    unit, digits = (100, 2) if metric == "accuracy" else (1, 4)
    rows: list[list[Any]] = [["run", "seeds", metric, "ci95", "seed sd", "difference", "paired ci95", "queries"]]
    for entry in entries:
        score, difference = entry.score, entry.difference
        figures = score.mean, score.ci95, entry.seed_deviation, difference.mean, difference.ci95
        cells = ["" if figure is None else round(unit * figure, digits) for figure in figures]
        rows.append([entry.name, len(entry.scores), *cells, "transductive" if score.transductive else "inductive"])
    return rows


def _mean(scores: list[Score]) -> Score:
    return scores[0]._replace(values=np.mean([score.values for score in scores], 0))


def _without_seed(run: Trained) -> str:
    return repr(sorted(item for item in run.settings.items() if item[0] not in ("seed", "key", "pretrained")))
