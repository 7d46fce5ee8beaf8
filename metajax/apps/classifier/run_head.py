"""A trained run, adapted to the user's examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.support import folds_of
from metajax.core.errors import DivergenceError
from metajax.core.types import Batch, Tree
from metajax.methods.metric.metric_based import MetricLearner
from metajax.runs.trained import Trained, whole
from metajax.training.evaluate import predictor

CHUNK = 256  # queries per compiled call
MOST_LEFT_OUT = 20  # a run adapts anew for each


@dataclass(frozen=True, eq=False)
class RunHead:
    run: Trained
    counts: tuple[int, ...]  # of the examples of each class, or of each task
    adapted: list[Tree]  # one, or for a regression one for each task

    @staticmethod
    def of(run: Trained, x: np.ndarray, y: np.ndarray, targets: np.ndarray | None) -> "RunHead":
        head = RunHead(run, tuple(np.bincount(y).tolist()), [])
        head.adapted.extend(map(head._compiled[0], head._supports(x, y, targets)))
        return head

    @staticmethod
    def restored(run: Trained, counts: tuple[int, ...], arrays: dict[str, np.ndarray], source: Path) -> "RunHead":
        head, y = RunHead(run, counts, []), np.arange(len(counts), dtype=np.int32).repeat(counts)
        x = run.spec.examples(len(y))
        supports = head._supports(x, y, np.zeros((len(y), 1), np.float32) if run.spec.regression else None)
        shapes = [jax.eval_shape(head._compiled[0], support) for support in supports]
        head.adapted.extend(whole(run.spec, arrays, shapes, source))
        return head

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, None]:
        """Each row's probabilities. A run has no measure of familiarity."""
        return softmax(self.outputs(x)[:, : len(self.counts)], 1), None

    def outputs(self, x: np.ndarray, task: int = 0) -> np.ndarray:
        _, predict = self._compiled
        size = min(CHUNK, 1 << (len(x) - 1).bit_length())  # few shapes, and so few compilations
        chunks = (np.resize(x[first : first + size], (size, *x.shape[1:])) for first in range(0, len(x), size))
        outputs = np.concatenate([predict(self.adapted[task], chunk) for chunk in chunks])[: len(x)]
        if not np.isfinite(outputs[:, : 1 if self.run.spec.regression else len(self.counts)]).all():
            raise DivergenceError("The predictions are not finite. The inputs may be far from any seen in training.")
        return outputs

    def held_out(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> HeldOut:
        (adapt, predict), ways = self._compiled, len(self.counts)
        learner, params, state, *_ = self.run
        if isinstance(learner, MetricLearner) and learner.is_plain and learner.embeds_alone(params, x):
            x = np.asarray(jax.jit(learner.embed)(params, x, state))  # once, rather than for each that is left out
            adapt, predict = predictor(learner.head_alone(), {**params, "embedding": {}}, None)
        folds = folds_of(y, groups, MOST_LEFT_OUT)
        asked, logits = [], [np.zeros((0, ways))]
        for fold in folds:
            adapted = adapt(Batch(x, y, groups != groups[fold.rows[0]], ways=ways))
            logits += [np.asarray(predict(adapted, x[i : i + 1]))[:, :ways] for i in fold.asked]
            asked += fold.asked.tolist()
        return HeldOut.of(softmax(np.concatenate(logits), 1), y[asked], len(folds), np.zeros(0))

    def _supports(self, x: np.ndarray, y: np.ndarray, targets: np.ndarray | None) -> list[Batch]:
        if targets is None:
            return [Batch(x, y, ways=len(self.counts))]
        return [Batch(x[y == task], targets[y == task]) for task in range(len(self.counts))]

    @cached_property
    def _compiled(self) -> tuple[Callable[[Batch], Tree], Callable[[Tree, Any], Array]]:
        return predictor(self.run.learner, self.run.params, self.run.state)
