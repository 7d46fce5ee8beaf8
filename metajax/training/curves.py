"""The figure of a run's log."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure


def learning_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """One panel for each metric of `run.history`, with its validation scores."""
    metrics = sorted({name.removeprefix("val_") for line in history for name in line} - {"step", "seconds"})
    figure = grid(len(metrics))
    for axes, metric in zip(figure.axes, metrics, strict=True):
        axes.set(xlabel="outer step", ylabel=metric)
        for name, label, style in ((metric, "training", ".-"), (f"val_{metric}", "validation", "o-")):
            if points := [(line["step"], line[name]) for line in history if name in line]:
                axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
        axes.legend()
    return figure


def grid(panels: int, height: float = 3.2) -> Figure:
    columns = min(3, max(1, panels))
    rows = math.ceil(max(1, panels) / columns)
    figure = Figure(figsize=(4.2 * columns, height * rows), layout="constrained")
    for panel in range(panels):
        figure.add_subplot(rows, columns, panel + 1)
    return figure
