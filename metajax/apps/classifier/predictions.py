"""A classifier's answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Prediction(NamedTuple):
    input: str
    label: str | None  # None is "none of these", or a regression
    probabilities: dict[str, float]  # by class name
    value: float | None = None  # of a regression
    familiarity: float | None = None  # how like the examples the input is
    candidates: tuple[str, ...] | None = None  # the prediction set, likeliest first, if a coverage was asked for


@dataclass(frozen=True, eq=False)
class Predictions(Sequence[Prediction]):
    """A `Prediction` for each input. They are held as arrays, so a million take little memory."""

    inputs: Sequence[str]
    classes: tuple[str, ...]
    probabilities: np.ndarray  # float[inputs, classes]
    values: np.ndarray | None = None
    familiarity: np.ndarray | None = None
    least_familiarity: float | None = None  # below it, an input is "none of these"
    least_probability: float | None = None  # of a class in a prediction set

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return [self[each] for each in range(len(self))[i]]
        if self.values is not None:
            return Prediction(self.inputs[i], None, {}, float(self.values[i]))
        row, candidates = self.probabilities[i], None
        familiarity = None if self.familiarity is None else float(self.familiarity[i])
        rejected = (
            familiarity is not None and self.least_familiarity is not None and familiarity < self.least_familiarity
        )
        if self.least_probability is not None:
            likely = np.argsort(-row, stable=True)[: np.count_nonzero(row >= np.float32(self.least_probability))]
            candidates = () if rejected else tuple(self.classes[k] for k in likely)
        label = None if rejected else self.classes[row.argmax()]
        probabilities = dict(zip(self.classes, row.tolist(), strict=True))
        return Prediction(self.inputs[i], label, probabilities, None, familiarity, candidates)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[Prediction]) -> list[Prediction]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Prediction]) -> list[Prediction]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self[:20]) + f" and {len(self) - 20:,} more" * (len(self) > 20)
