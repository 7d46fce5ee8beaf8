"""A learner's score on some episodes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from metajax.core import metrics
from metajax.core.errors import InputError


class Drawn(NamedTuple):
    """Which episodes a score is of."""

    origin: Any  # of their source
    signatures: np.ndarray  # a number for each, from its contents

    def same_as(self, other: "Drawn") -> bool:
        return self.origin == other.origin and np.allclose(self.signatures, other.signatures, 1e-4, 1e-3)


class Score(NamedTuple):
    """`values` has the figure named `metric` for each episode. An accuracy is from 0 to 1."""

    metric: str
    values: np.ndarray
    transductive: bool = False
    details: Mapping[str, np.ndarray] = {}  # the learner's other metrics, for each episode
    declared: metrics.Metric | None = None
    episodes: Drawn | None = None

    @property
    def meaning(self) -> metrics.Metric:
        return self.declared or metrics.standard(self.metric)

    @property
    def higher_is_better(self) -> bool | None:
        return self.meaning.higher_is_better

    @property
    def mean(self) -> float:
        return float(self.values.mean(dtype=np.float64))

    @property
    def ci95(self) -> float:
        """Half the width of the 95% interval of the mean. It is 0 for a single episode."""
        count = len(self.values)
        return float(1.96 * self.values.std(ddof=min(1, count - 1), dtype=np.float64) / math.sqrt(count))

    def minus(self, other: "Score") -> "Score":
        """The difference in each episode, whose interval is the paired one."""
        alike = (self.metric, len(self.values)) == (other.metric, len(other.values))
        if not alike or (self.episodes and other.episodes and not self.episodes.same_as(other.episodes)):
            raise InputError(
                f"Only scores of one metric on the same episodes can be paired, not {self} and {other}. Evaluate "
                "both on the same tasks, with the same key."
            )
        transductive = self.transductive or other.transductive
        return self._replace(values=self.values - other.values, transductive=transductive, details={})

    def __str__(self) -> str:
        setting = "transductive" if self.transductive else "inductive"
        return f"{self.metric} {self.meaning.shown(self.mean, self.ci95)} ({len(self.values)} episodes, {setting})"
