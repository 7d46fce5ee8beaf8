"""Pen strokes, as the page sends them and as a model sees them."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError
from metajax.data.inputs.images import pixels
from metajax.data.inputs.preparation import Pictures

Drawing = tuple[tuple[tuple[float, float], ...], ...]  # strokes of (x, y) points, from 0 to 1
MOST_POINTS = 5_000  # in one drawing
# As shares of the side. The longer side of the ink, and the pen's width, are about Omniglot's.
EXTENT, PEN = 0.65, 0.045
LEAST_EXTENT = 0.25  # of the pad: less than this, as when the pen has just come down, is not magnified further
OVERSAMPLED_SIDE = 224


def parsed(strokes: Any, name: str) -> Drawing:
    """JSON as a drawing, which may be empty."""
    if not isinstance(strokes, list) or not all(isinstance(stroke, list) and stroke for stroke in strokes):
        raise InputError(f"{name} must be a list of strokes, each a list of one or more [x, y] points.")
    if (count := sum(map(len, strokes))) > MOST_POINTS:
        raise InputError(f"{name} has {count} points, but the limit is {MOST_POINTS}. Clear it and draw again.")
    if not all(_is_point(point) for stroke in strokes for point in stroke):
        raise InputError(f"Each point of {name} must be [x, y], with both numbers from 0 to 1.")
    return tuple(tuple(map(tuple, stroke)) for stroke in strokes)


def rendered(drawing: Drawing, inputs: Pictures) -> np.ndarray:
    """A centred picture of black ink on white, prepared as the run's other inputs are."""
    side, canvas = OVERSAMPLED_SIDE, Image.new("L", (OVERSAMPLED_SIDE, OVERSAMPLED_SIDE))
    if drawing:
        points, pen, width = np.concatenate(drawing), ImageDraw.Draw(canvas), round(PEN * side)
        centre, extent = (points.min(0) + points.max(0)) / 2, max(np.ptp(points, axis=0).max(), LEAST_EXTENT)
        for stroke in drawing:
            places = side * (0.5 + (stroke - centre) * EXTENT / extent)
            pen.line(np.vstack([places, places[-1]]).ravel().tolist(), fill=255, width=width)
            for place in places.tolist():
                pen.circle(place, (width - 1) / 2, fill=255)
    return as_inputs(inputs(255 - pixels(canvas)))


def _is_point(point: Any) -> bool:
    return isinstance(point, list) and len(point) == 2 and all(type(a) in (int, float) and 0 <= a <= 1 for a in point)
