"""Invented handwriting, so that image examples and tests need no download."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from metajax.data.benchmarks.official import Record
from metajax.data.inputs.images import pixels

CLASSES, DRAWINGS, OVERSAMPLING = 300, 20, 4


def glyphs(size: int) -> Iterator[Record]:
    """Each class is two to four curved strokes; each drawing shakes, turns and moves them a little."""
    random = np.random.RandomState(0)  # unlike Generator's, its stream is frozen across NumPy versions
    t = np.linspace(0, 1, 12)[:, None]
    bezier = np.hstack([(1 - t) ** 2, 2 * t * (1 - t), t**2])
    side = size * OVERSAMPLING
    for glyph in range(CLASSES):
        strokes = random.uniform(-0.38, 0.38, (random.randint(2, 5), 3, 2))
        for _ in range(DRAWINGS):
            warp = np.eye(2) + random.normal(0, 0.06, (2, 2))
            points = (strokes + random.normal(0, 0.025, strokes.shape)) @ warp + random.normal(0.5, 0.025, 2)
            canvas = Image.new("L", (side, side))
            for curve in side * bezier @ points:
                ImageDraw.Draw(canvas).line(curve.ravel().tolist(), fill=255, width=max(1, side // 20))
            yield Record("train", f"glyph{glyph:03}", pixels(canvas.reduce(OVERSAMPLING)))
