"""Figures. Each function returns a `Figure` to save or show, and touches no global Matplotlib state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metajax.apps.behaviour import behaviour
from metajax.core.learner import Learner
from metajax.core.sources import Tasks
from metajax.core.types import Tree
from metajax.methods.parts import STRIDE, decompose
from metajax.methods.soft.knn import Prototypes
from metajax.training.curves import grid, learning_curves

__all__ = ["adaptation", "behaviour", "contact_sheet", "curves", "decision_regions", "learning_curves", "parts"]


def adaptation(learners: Mapping[str, Learner], params: Tree, tasks: Tasks, key: Array, panels: int = 3) -> Figure:
    """What each learner makes of the same few episodes of a regression from one number to one."""
    figure = grid(panels)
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
    figure = grid(len(classifiers), height=4)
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
    figure = grid(len(panels))
    for axes, (title, lines) in zip(figure.axes, panels.items(), strict=True):
        axes.set(title=title, **axes_options)
        for name, values in lines.items():
            axes.plot(*zip(*((x, y) for x, y in enumerate(values) if y is not None), strict=True), label=name)
        axes.legend(fontsize="small")
    return figure


def contact_sheet(blocks: Mapping[str, Any]) -> Figure:
    """Titled blocks of `[rows, columns, height, width, channels]` images from 0 to 1, side by side."""
    rows, columns = max(len(block) for block in blocks.values()), [np.shape(block)[1] for block in blocks.values()]
    figure = Figure(figsize=(0.6 * sum(columns) + 0.5, 0.6 * rows + 0.4), layout="constrained")
    panels = figure.subplots(1, len(blocks), width_ratios=columns, squeeze=False)[0]
    for axes, (title, block) in zip(panels, blocks.items(), strict=True):
        images = np.asarray(block)
        _show_tiles(axes, title, 1 - images.repeat(3, -1) if images.shape[-1] == 1 else images)
    return figure


def parts(params: Tree, x: Any) -> Figure:
    """A `parts` learner's dictionary, with a colour for each part, and the drawings `x` made of those parts."""
    canvas, ink, shares, _, dictionary = jax.device_get(decompose(params, x))
    count, side, _ = dictionary.shape
    pigments = 1 - 0.85 * colormaps["hsv"](np.arange(count) / count)[:, :3]
    coloured = dictionary.clip(0, 1)[..., None] * pigments[:, None, None]
    redrawn = np.zeros((len(canvas), *np.add(canvas.shape[1:], side), 3))
    for drawing, row, column in np.argwhere(ink > ink.max((1, 2), keepdims=True) / 2):
        place = redrawn[drawing, STRIDE * row :, STRIDE * column :][:side, :side]
        part = coloured[shares[drawing, row, column].argmax()]
        place[:] = np.where(part.sum(-1, keepdims=True) > place.sum(-1, keepdims=True), part, place)
    redrawn = redrawn[:, side // 2 :, side // 2 :][:, : canvas.shape[1], : canvas.shape[2]]

    figure = Figure(figsize=(9, 6), layout="constrained")
    above, below = figure.subplots(2)
    rows = math.ceil(count / 12)
    tiles = np.pad(coloured, [(0, 12 * rows - count), (0, 0), (0, 0), (0, 0)]).reshape(rows, 12, side, side, 3)
    _show_tiles(above, "the dictionary", 1 - tiles)
    drawings = np.stack([canvas[..., None].repeat(3, -1), redrawn])
    _show_tiles(below, "drawings, and the likeliest part in each inked place", 1 - drawings)
    return figure


def _show_tiles(axes: Axes, title: str, tiles: np.ndarray) -> None:
    framed = np.pad(tiles.clip(0, 1), [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=0.85)
    axes.imshow(np.hstack(np.hstack(framed))[:-1, :-1], interpolation="nearest")  # type: ignore[call-overload]
    axes.set(title=title, xticks=[], yticks=[])
