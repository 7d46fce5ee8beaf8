"""Figures. Each function returns a `Figure` to save or show, and touches no global Matplotlib state."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from metajax.types import Learner, Tasks, Tree


def learning_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """One panel for each metric of `run.history`, with its validation scores."""
    metrics = sorted({name.removeprefix("val_") for line in history for name in line} - {"step", "seconds"})
    figure = Figure(figsize=(4.5 * max(1, len(metrics)), 3.2), layout="constrained")
    for column, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(1, len(metrics), column, xlabel="outer step", ylabel=metric)
        for name, label, style in ((metric, "training", ".-"), (f"val_{metric}", "validation", "o-")):
            if points := [(line["step"], line[name]) for line in history if name in line]:
                axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
        axes.legend()
    return figure


def adaptation(
    learners: Mapping[str, Learner], params: Tree, tasks: Tasks, key: Array, panels: int = 3
) -> Figure:
    """What each learner makes of the same few episodes of a regression from one number to one."""
    figure = Figure(figsize=(4 * panels, 3.2), layout="constrained")
    for column, episode_key in enumerate(jax.random.split(key, panels), 1):
        support, query, _ = tasks.sample(episode_key)
        order = np.argsort(query.x[:, 0])
        axes = figure.add_subplot(1, panels, column, xlabel="x")
        axes.plot(query.x[order], query.y[order], color="0.75", linewidth=4, label="truth")
        for label, learner in learners.items():
            adapted = jax.jit(learner.adapt)(params, support, episode_key)
            axes.plot(query.x[order], learner.predict(adapted, query.x[order]), label=label)
        axes.plot(support.x, support.y, "k^", label="support")
    figure.axes[0].legend(fontsize="small")
    return figure
