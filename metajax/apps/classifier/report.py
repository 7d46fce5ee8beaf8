"""How a classifier did on labelled examples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from metajax.apps.classifier.held_out import accuracy_with_interval
from metajax.apps.classifier.predictions import Predictions
from metajax.core.errors import InputError
from metajax.core.tabulate import as_markdown, counted, printable

MOST_IN_A_MATRIX, MOST_LISTED = 20, 10


@dataclass(frozen=True, eq=False)
class Report:
    """What `Classifier.report` returns. Printing it gives what `metajax score` prints."""

    predictions: Predictions
    truth: np.ndarray  # each example's class, by name
    groups: np.ndarray | None = None  # the examples of one are not independent, which widens the intervals

    @cached_property
    def right(self) -> np.ndarray:
        return self.predictions.probabilities.argmax(1) == self._y

    @property
    def accuracy(self) -> dict[str, float]:
        """The `accuracy`, the `low` and `high` ends of its 95% interval, and the number of `examples`."""
        return accuracy_with_interval(self.right, self._group_numbers.max() + 1)

    @property
    def majority(self) -> float:
        """The accuracy of always answering with the commonest class."""
        return float(np.bincount(self._y).max() / len(self._y))

    @property
    def log_loss(self) -> float:
        return float(-np.log(self._own.clip(1e-30)).mean(dtype=float))

    @cached_property
    def confusion(self) -> np.ndarray:
        """`int[true class, predicted class]`, in the order of the classifier's `names`."""
        ways = len(self.predictions.classes)
        pairs = self._y * ways + self.predictions.probabilities.argmax(1)
        return np.bincount(pairs, minlength=ways**2).reshape(ways, ways)

    @property
    def by_class(self) -> dict[str, float]:
        rows = zip(self.predictions.classes, self.confusion.diagonal(), self.confusion.sum(1), strict=True)
        return {name: float(right / count) for name, right, count in rows if count}

    def suspects(self, count: int = MOST_LISTED) -> list[int]:
        """The wrongly classified examples whose own label is least likely. They may be mislabelled."""
        wrong = np.flatnonzero(~self.right)
        return wrong[np.argsort(self._own[wrong], stable=True)][:count].tolist()

    def minus(self, other: "Report") -> tuple[float, float]:
        """The difference in accuracy on the same examples, and half the width of its paired 95% interval."""
        if self.predictions.inputs != other.predictions.inputs or (self.truth != other.truth).any():
            raise InputError("Only reports on the same examples can be paired.")
        gains = self.right.astype(float) - other.right
        by_group = np.bincount(self._group_numbers, gains - gains.mean())
        # Half a disagreement each way (Agresti and Min 2005), so that a few examples never give an interval of 0.
        return float(gains.mean()), float(1.96 * np.sqrt(np.square(by_group).sum() + 1) / len(gains))

    def __str__(self) -> str:
        lines = [f"accuracy {shown(self.accuracy)}", f"always the commonest class {self.majority:.1%}"]
        lines += [f"log loss {self.log_loss:.3f}", "", self._confusion_text()]
        if suspects := self.suspects():
            lines += ["", "Most likely to be mislabelled:"]
        for i in suspects:
            name, label, probabilities, *_ = self.predictions[i]
            lines.append(
                printable(f"{name} is labelled {self.truth[i]}, but looks {probabilities[label]:.1%} like {label}")
            )
        return "\n".join(lines)

    def _confusion_text(self) -> str:
        names, confusion = self.predictions.classes, self.confusion
        if len(names) <= MOST_IN_A_MATRIX:
            rows = [[name, *map(str, row)] for name, row in zip(names, confusion, strict=True)]
            return as_markdown([["true / predicted", *names], *rows])
        errors = confusion * ~np.eye(len(names), dtype=bool)
        worst = zip(
            *np.unravel_index(np.argsort(-errors, None, stable=True)[:MOST_IN_A_MATRIX], errors.shape), strict=True
        )
        rows = [[names[i], names[j], str(errors[i, j])] for i, j in worst if errors[i, j]]
        return as_markdown([["true", "predicted", "examples"], *rows])

    @cached_property
    def _y(self) -> np.ndarray:
        index = {name: i for i, name in enumerate(self.predictions.classes)}
        return np.array([index[name] for name in self.truth.tolist()])

    @property
    def _own(self) -> np.ndarray:
        return self.predictions.probabilities[np.arange(len(self._y)), self._y]

    @property
    def _group_numbers(self) -> np.ndarray:
        if self.groups is None or (self.groups == "").any():
            return np.arange(len(self.truth))
        return np.unique(self.groups, return_inverse=True)[1]


def shown(score: dict[str, float]) -> str:
    interval = f"95% interval {score['low']:.1%} to {score['high']:.1%}, " if "low" in score else ""
    return f"{score['accuracy']:.1%} ({interval}{counted(int(score['examples']), 'example')})"
