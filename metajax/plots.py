"""Figures. Each function returns a `Figure` to save or show, and touches no global Matplotlib state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from metajax.soft.knn import Prototypes
from metajax.types import Learner, Tasks, Tree


def learning_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """One panel for each metric of `run.history`, with its validation scores."""
    metrics = sorted({name.removeprefix("val_") for line in history for name in line} - {"step", "seconds"})
    figure = _grid(len(metrics))
    for axes, metric in zip(figure.axes, metrics, strict=True):
        axes.set(xlabel="outer step", ylabel=metric)
        for name, label, style in ((metric, "training", ".-"), (f"val_{metric}", "validation", "o-")):
            if points := [(line["step"], line[name]) for line in history if name in line]:
                axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
        axes.legend()
    return figure


def adaptation(learners: Mapping[str, Learner], params: Tree, tasks: Tasks, key: Array, panels: int = 3) -> Figure:
    """What each learner makes of the same few episodes of a regression from one number to one."""
    figure = _grid(panels)
    for axes, episode_key in zip(figure.axes, jax.random.split(key, panels), strict=True):
        support, query, _ = tasks.sample(episode_key)
        order = np.argsort(query.x[:, 0])
        axes.plot(query.x[order], query.y[order], color="0.75", linewidth=4, label="truth")
        for label, learner in learners.items():
            adapted = jax.jit(learner.adapt)(params, support, episode_key)
            axes.plot(query.x[order], learner.predict(adapted, query.x[order]), label=label)
        axes.plot(support.x, support.y, "k^", label="support")
    figure.axes[0].legend(fontsize="small")
    return figure


def decision_regions(classifiers: Mapping[str, Prototypes], reach: Mapping[str, float] | None = None) -> Figure:
    """The class of each point of the plane, around the prototypes or within `reach[name]` of their centre."""
    figure = _grid(len(classifiers), height=4)
    for axes, (name, prototypes) in zip(figure.axes, classifiers.items(), strict=True):
        points = np.asarray(prototypes.points)
        centre = points.mean(0)
        half = (reach or {}).get(name) or 1.4 * np.abs(points - centre).max()
        xs, ys = np.linspace(centre - half, centre + half, 400).T
        classes = prototypes.predict(np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)).reshape(400, 400)
        axes.imshow(
            classes % 20,
            origin="lower",
            extent=(xs[0], xs[-1], ys[0], ys[-1]),
            cmap="tab20",
            vmin=0,
            vmax=19,
            interpolation="none",
        )
        axes.set(title=name, xlim=xs[[0, -1]], ylim=ys[[0, -1]])
        axes.plot(*points.T, "o", color="white", markeredgecolor="black")
    return figure


def curves(panels: Mapping[str, Mapping[str, Sequence[float | None]]], **axes_options: Any) -> Figure:
    """A panel for each title, with a line for each name. A value's index is its x, and None is left out."""
    figure = _grid(len(panels))
    for axes, (title, lines) in zip(figure.axes, panels.items(), strict=True):
        axes.set(title=title, **axes_options)
        for name, values in lines.items():
            axes.plot(*zip(*((x, y) for x, y in enumerate(values) if y is not None), strict=True), label=name)
        axes.legend(fontsize="small")
    return figure


def _grid(panels: int, height: float = 3.2) -> Figure:
    columns = min(3, max(1, panels))
    rows = math.ceil(max(1, panels) / columns)
    figure = Figure(figsize=(4.2 * columns, height * rows), layout="constrained")
    for panel in range(panels):
        figure.add_subplot(rows, columns, panel + 1)
    return figure
