"""What a learner is scored by, and which way is better."""

import math
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from metajax.core import batches, losses
from metajax.core.errors import InputError
from metajax.core.types import Batch, Metrics, Tree

__all__ = ["ACCURACY", "LOSS", "MSE", "RETURN", "Metric", "accuracy_ignoring"]


@dataclass(frozen=True)
class Metric:
    """The figure by which `evaluate` judges a learner, and by which validation chooses a checkpoint.

    Attributes:
        name: the figure's name. If there are several, this one is the headline and the rest are details.
        measure: `measure(outputs, y)`, written like a loss. It returns the figure, or a dict that holds it. A
            learner with a `test` of its own needs none.
        higher_is_better: the direction, without which no checkpoint can be chosen.
        percent: whether it is a share from 0 to 1 that is shown in percent.
        transductive: whether queries inform each other. The learner's `predict` then takes their `mask=`.
    """

    name: str | None = None
    measure: Callable[..., Any] | None = None
    _: KW_ONLY
    higher_is_better: bool | None = None
    percent: bool = False
    transductive: bool = False

    def __call__(self, outputs: Tree, query: Batch) -> Metrics:
        if self.measure is None:
            return losses.score(outputs, query)
        figures = losses.over_batch(self.measure, outputs, query)
        return figures if isinstance(figures, dict) else {self.name or "score": figures}

    def among(self, names: Collection[str]) -> "Metric":
        """This metric, given the `names` of the figures that a learner reports."""
        if self.name in names:
            return self
        if len(names) == 1:
            (name,) = names
        elif set(names) == {"before", "after"}:  # the manual's pair, for a task with no labels
            name = "after"
        else:
            raise InputError(
                f"The learner reports {', '.join(sorted(names)) or 'nothing'}. Declare which figure it is judged "
                "by: give it score=metajax.Metric(NAME, higher_is_better=...)."
            )
        return replace(standard(name), transductive=self.transductive)

    def shown(self, mean: float, ci95: float) -> str:
        """A mean and its interval, with at least three significant digits in the mean."""
        if self.percent:
            return f"{mean:.2%} ± {100 * ci95:.2f}"
        digits = decimals(mean or ci95)
        return f"{mean:.{digits}f} ± {ci95:.{digits}f}"


class OfBatch(Metric):
    """A plain `score(outputs, query)` function, which sees the whole batch and declares nothing."""

    def __call__(self, outputs: Tree, query: Batch) -> Metrics:
        assert self.measure
        figures = self.measure(outputs, query)
        return figures if isinstance(figures, dict) else {"score": figures}


ACCURACY = Metric("accuracy", losses.accuracy, higher_is_better=True, percent=True)
MSE = Metric("mse", losses.mse, higher_is_better=False)
LOSS = Metric("loss", higher_is_better=False)
RETURN = Metric("return", higher_is_better=True)


def accuracy_ignoring(label: int) -> Metric:
    """Accuracy over the tokens or pixels whose label is not `label`, such as padding or a void class."""

    def measure(logits: Array, y: Array, mask: Array | None = None) -> Array:
        counted = y != label if mask is None else (y != label) & batches.as_column(mask, y.ndim)
        return losses.accuracy(logits, jnp.where(counted, y, 0), counted)

    return replace(ACCURACY, measure=measure)


def default_score(loss: losses.Loss) -> Metric:
    """For any other loss than these two, it depends on whether the episodes' labels belong to them."""
    if loss is losses.cross_entropy or loss is losses.mse:
        return ACCURACY if loss is losses.cross_entropy else MSE
    return OfBatch(measure=partial(losses.score, loss=loss))


def standard(name: str) -> Metric:
    """The metric of that name that metajax defines, or else one with no direction."""
    return {metric.name: metric for metric in (ACCURACY, MSE, LOSS, RETURN)}.get(name, Metric(name))


def decimals(value: float, least: int = 3) -> int:
    """The decimal places that show `least` significant digits of a small number."""
    return max(least, least - 1 - math.floor(math.log10(abs(value)))) if value and math.isfinite(value) else least
