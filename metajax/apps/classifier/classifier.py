"""A fitted classifier: its predictions and its scores."""

import dataclasses
import logging
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from metajax.apps.classifier import files
from metajax.apps.classifier.examples import Examples
from metajax.apps.classifier.heads import KEPT, Calibration
from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.inputs import Encoded, Input, Labelled, Pictures, Rows
from metajax.apps.classifier.linear_head import LinearHead
from metajax.apps.classifier.predictions import Predictions
from metajax.apps.classifier.report import Report
from metajax.apps.classifier.run_head import RunHead
from metajax.apps.classifier.support import unit
from metajax.apps.classifier.texts import Texts
from metajax.core.errors import InputError
from metajax.core.tabulate import counted
from metajax.data.inputs.columns import Columns

NUMBERS_AT_ONCE = 2**20  # inputs or probabilities
Reader = Pictures | Rows | Texts
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """What `fit` and `load_classifier` return. No prediction depends on the other inputs."""

    names: tuple[str, ...]
    reader: Reader
    head: LinearHead | RunHead
    held_out: HeldOut
    scores: dict[str, dict[str, float]]  # accuracies, by how they were estimated
    equal_priors: bool
    calibration: Calibration | None  # a backbone's, for when no example can be left out
    examples: Examples | None  # at hand after fitting, or if the file keeps them
    keeps_examples: bool  # whether its file, or its pickle, has them
    digest: str  # of the examples
    described: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's descriptions, by class

    @property
    def is_regression(self) -> bool:
        return isinstance(self.head, RunHead) and self.head.run.spec.regression

    @property
    def takes_texts(self) -> bool:
        return isinstance(self.reader, Texts)

    def predict(self, inputs: Input, *, reject: bool | float = False, coverage: float | None = None) -> Predictions:
        """One prediction for each picture, text or row.

        Args:
            reject: give an unfamiliar input the label None. A number is the share of the known classes' examples
                that this may happen to, and True means 0.05.
            coverage: also give `candidates`, which include the right class for that share of inputs.
        """
        return self.predict_encoded(self.encode(inputs, thumbnails=False), reject, coverage)

    def encode(self, inputs: Input, sheet: str = "", thumbnails: bool = True) -> Encoded:
        if isinstance(inputs, list | tuple) and not inputs:
            raise InputError("There is nothing to predict.")
        return self.reader.encode(inputs, sheet, thumbnails)

    def predict_encoded(
        self, encoded: Encoded, reject: bool | float = False, coverage: float | None = None
    ) -> Predictions:
        thresholds = self._least_familiarity(reject), self._least_probability(coverage)
        if self.is_regression:
            return Predictions(encoded.names, (), np.zeros((len(encoded.x), 0)), self._values(encoded))
        probabilities = np.empty((len(encoded.x), len(self.names)), np.float32)
        familiarity = np.empty(len(encoded.x), np.float32) if isinstance(self.head, LinearHead) else None
        for rows in self.blocks(encoded):
            probabilities[rows], familiar = self.head(self.reader.inputs(encoded.x[rows]))
            if familiarity is not None:
                familiarity[rows] = familiar
        return Predictions(encoded.names, self.names, probabilities, None, familiarity, *thresholds)

    def blocks(self, encoded: Encoded) -> Iterator[slice]:
        """As many inputs at a time as take little memory."""
        width = encoded.x[0].size if self.takes_texts else self.reader.inputs(encoded.x[:1]).size
        step = max(1, NUMBERS_AT_ONCE // max(len(self.names), width, 64))
        return (slice(first, first + step) for first in range(0, len(encoded.x), step))

    def report(self, labelled: Input, y: Any = None, *, columns: Columns | None = None) -> Report:
        """How it does on labelled examples, which are given as to `fit`. Classes are matched by name."""
        if self.is_regression:
            raise InputError("Only classes can be scored here. `metajax eval` scores a run's regression.")
        return self.report_on(self.reader.labelled(labelled, y, columns or Columns()))

    def report_on(self, labelled: Labelled) -> Report:
        if unknown := sorted(set(labelled.truth.tolist()) - set(self.names)):
            raise InputError(
                f"The class {unknown[0]!r} is among these examples, but the classifier was not fitted to it."
            )
        if copies := int(self.copies_in(labelled.encoded).sum()):
            log.warning("The score is flattered by %s that the classifier was fitted to.", counted(copies, "example"))
        return Report(self.predict_encoded(labelled.encoded), labelled.truth, labelled.groups)

    def score(self, labelled: Input, label: str = "") -> dict[str, float]:
        """The accuracy on each class of a folder of classes, or of a table."""
        return self.report(labelled, columns=Columns(label)).by_class

    def copies_in(self, encoded: Encoded) -> np.ndarray:
        """`bool[n]`: which inputs were fitted, as far as its examples are at hand."""
        known = {row.tobytes() for row in examples.x} if (examples := self.examples_at_hand()) else set()
        return np.array([row.tobytes() in known for row in encoded.x])

    def examples_at_hand(self) -> Examples | None:
        """Its own, or those in the cache of the machine that saved it."""
        return self.examples or files.cached_examples(self.digest)

    def nearest(self, encoded: Encoded, count: int) -> np.ndarray:
        """`int[n, count]`: the examples most like each input, in a backbone's embeddings or a run's outputs."""
        if not (examples := self.examples_at_hand()):
            raise InputError("The classifier's examples are not on this machine. Fit it with --keep-examples.")

        def described(x: np.ndarray) -> np.ndarray:
            x = self.reader.inputs(x)
            if isinstance(self.head, RunHead):
                x = self.head.outputs(x)[:, : len(self.names)]
                x = x - x.mean(1, keepdims=True)
            return unit(x)

        return np.argsort(-described(encoded.x) @ described(examples.x).T, 1, stable=True)[:, :count]

    def save(self, path: str | PathLike[str], *, with_backbone: bool = False) -> None:
        """One safetensors file. `with_backbone` puts the backbone's weights in it, for a machine with no network."""
        files.save(self, Path(path).expanduser(), with_backbone)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, files.stored(self)

    def _least_familiarity(self, reject: bool | float) -> float | None:
        if not reject:
            return None
        rate = 1 - KEPT if reject is True else _share("reject", reject)
        if (threshold := self.held_out.least_familiarity(rate)) is not None:
            return threshold
        if self.calibration and self.calibration.threshold is not None and np.isclose(rate, 1 - KEPT):
            return self.calibration.threshold
        raise InputError(
            "This classifier has no threshold for none of these at that rate. That takes a class with two different "
            "examples, and no run. With one example of each class, a backbone's validation classes give one for 0.05."
        )

    def _least_probability(self, coverage: float | None) -> float | None:
        return None if coverage is None else self.held_out.least_probability(_share("coverage", coverage))

    def _values(self, encoded: Encoded) -> np.ndarray:
        assert isinstance(self.reader, Rows) and isinstance(self.head, RunHead)
        tasks, values = (
            np.full(len(encoded.x), "") if encoded.tasks is None else encoded.tasks,
            np.zeros(len(encoded.x)),
        )
        for task in np.unique(tasks).tolist():
            if task not in self.names:
                raise InputError(f"There were no examples of the task {task!r} when fitting.")
            asked = tasks == task
            values[asked] = self.head.outputs(self.reader.inputs(encoded.x[asked]), self.names.index(task))[:, 0]
        return self.reader.columns.mean[-1] + self.reader.columns.deviation[-1] * values


def load_classifier(path: str | PathLike[str], backbone: str | PathLike[str] | None = None) -> Classifier:
    """A file that `Classifier.save` wrote. `backbone` says where its backbone's folder is, if that has moved."""
    return Classifier(**files.load(Path(path).expanduser(), backbone))


def _unpickled(arrays: dict[str, np.ndarray], details: dict[str, Any]) -> Classifier:
    return Classifier(**files.restored(arrays, details, Path("the pickle")))


def _share(name: str, value: float) -> float:
    if not 0 < value < 1:
        raise InputError(f"{name} must be between 0 and 1, not {value}.")
    return value
