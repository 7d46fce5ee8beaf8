"""Pictures of a classifier's answers: each beside its nearest examples, and its confusion matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from metajax.apps.classifier.classifier import Classifier
from metajax.apps.classifier.inputs import Encoded
from metajax.apps.classifier.predictions import Prediction
from metajax.apps.classifier.report import Report
from metajax.core.errors import InputError
from metajax.core.tabulate import printable

NEIGHBOURS, MOST_ROWS = 4, 100
MOST_NUMBERED, MOST_NAMED = 25, 100  # classes of a confusion matrix


def contact_sheet(classifier: Classifier, encoded: Encoded, predictions: Sequence[Prediction]) -> Figure:
    """A row for each of `classifier.encode(inputs)`."""
    if encoded.thumbnails is None:
        raise InputError("Only a classifier of pictures can show its nearest examples.")
    if len(predictions) > MOST_ROWS:
        raise InputError(f"A sheet shows up to {MOST_ROWS} predictions, not {len(predictions)}.")
    nearest = classifier.nearest(encoded, NEIGHBOURS)
    examples = classifier.examples_at_hand()
    assert examples and examples.thumbnails is not None
    figure = Figure(figsize=(1.5 * (1 + nearest.shape[1]), 1.7 * len(nearest)), layout="constrained")
    rows = figure.subplots(len(nearest), 1 + nearest.shape[1], squeeze=False)

    def show(axes: Any, picture: Any, *lines: str, **style: Any) -> None:
        axes.imshow(picture)
        axes.set_axis_off()
        axes.set_title("\n".join(map(_short, lines)), fontsize=8, parse_math=False, **style)

    for (first, *others), picture, prediction, neighbours in zip(
        rows, encoded.thumbnails, predictions, nearest, strict=True
    ):
        label = prediction.label
        answer = "none of these" if label is None else f"{prediction.probabilities[label]:.0%} {label}"
        show(first, picture, Path(prediction.input).name, answer, weight="bold")
        for axes, i in zip(others, neighbours, strict=True):
            show(axes, examples.thumbnails[i], classifier.names[examples.y[i]])
    return figure


def confusion_matrix(report: Report) -> Figure:
    """A row for each true class, shaded by the share of its examples that each class was given."""
    counts, names = report.confusion, [_short(name) for name in report.predictions.classes]
    side = min(3 + 0.35 * len(names), 18)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes, shares = figure.subplots(), counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true", title=f"accuracy {report.accuracy['accuracy']:.1%}")
    if len(names) <= MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    for i, j in np.argwhere(counts) if len(names) <= MOST_NUMBERED else ():
        axes.text(j, i, counts[i, j], ha="center", va="center", fontsize=8, color="w" if shares[i, j] > 0.5 else "k")
    return figure


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= 18 else f"{name[:17]}…"
