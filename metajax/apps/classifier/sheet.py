"""A picture of each prediction beside its nearest examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from metajax.apps.classifier.classifier import Classifier, Prediction
from metajax.apps.classifier.inputs import Encoded
from metajax.core.errors import InputError
from metajax.core.tabulate import printable

NEIGHBOURS, MOST_ROWS = 4, 100


def contact_sheet(classifier: Classifier, encoded: Encoded, predictions: Sequence[Prediction]) -> Figure:
    """A row for each of `classifier.encode(inputs)`."""
    thumbnails = classifier.examples.thumbnails
    if thumbnails is None or encoded.thumbnails is None:
        raise InputError("Only a classifier of pictures can show its nearest examples.")
    if len(predictions) > MOST_ROWS:
        raise InputError(f"A sheet shows up to {MOST_ROWS} predictions, not {len(predictions)}.")
    nearest = classifier.nearest(encoded, NEIGHBOURS)
    figure = Figure(figsize=(1.5 * (1 + nearest.shape[1]), 1.7 * len(nearest)), layout="constrained")
    rows = figure.subplots(len(nearest), 1 + nearest.shape[1], squeeze=False)

    def show(axes: Any, picture: Any, *lines: str, **style: Any) -> None:
        axes.imshow(picture)
        axes.set_axis_off()
        title = "\n".join(line if len(line) <= 18 else f"{line[:17]}…" for line in map(printable, lines))
        axes.set_title(title, fontsize=8, parse_math=False, **style)

    for (first, *others), picture, prediction, neighbours in zip(
        rows, encoded.thumbnails, predictions, nearest, strict=True
    ):
        label = prediction.label
        answer = "none of these" if label is None else f"{prediction.probabilities[label]:.0%} {label}"
        show(first, picture, Path(prediction.input).name, answer, weight="bold")
        for axes, i in zip(others, neighbours, strict=True):
            show(axes, thumbnails[i], classifier.names[classifier.examples.y[i]])
    return figure
