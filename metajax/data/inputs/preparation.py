"""How an input becomes what a model takes. A run stores one such value, which every command then uses."""

import math
from typing import Literal

import msgspec
import numpy as np

from metajax.data import disk
from metajax.data.inputs import images

FLAG_DEVIATION = 0.5  # a rare flag's own deviation would magnify it


class Pictures(msgspec.Struct, frozen=True, tag="pictures"):
    """Pictures of one size, grey or in colour."""

    shape: tuple[int, int, int]
    light_ink: bool  # whether the model knows only light marks on a dark ground, the reverse of how people draw
    display: images.Display = images.Display()  # how the run's own files were decoded

    @staticmethod
    def of(x: np.ndarray, display: images.Display) -> "Pictures":
        """What makes other pictures like these training examples."""
        grey = x.shape[-1] == 1 and x.dtype == np.uint8
        light_ink = grey and not any(_mostly_light(block).any() for block in disk.blocks(x))
        return Pictures(x.shape[1:], light_ink, display)  # type: ignore[arg-type]

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        """From one `uint8[height, width, 1 or 3]` picture."""
        picture = images.with_channels(picture[None], self.shape[-1])
        if self.light_ink and _mostly_light(picture)[0]:
            picture = 255 - picture
        return images.resize(picture[0], self.shape[:2])


class Feature(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to read a column."""

    name: str
    kind: Literal["number", "boolean", "date", "category"] = "number"
    levels: tuple[str, ...] = ()  # of a category
    pattern: str = ""  # of a date


class Rows(msgspec.Struct, frozen=True, tag="rows"):
    """A table's values as a model's inputs, with mean 0 and standard deviation 1. A regression's target comes last.

    A category becomes an input for each level. A missing value becomes the mean, and sets an input of its own.
    """

    features: tuple[Feature, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]  # 0 for an input that never varied, and so is ignored
    gaps: tuple[int, ...] = ()  # the features that were missing in some of the examples

    @staticmethod
    def of(features: tuple[Feature, ...], values: np.ndarray) -> "Rows":
        gaps = tuple(np.flatnonzero(np.isnan(values[:, : len(features)]).any(0)).tolist())
        x, is_flag = Rows(features, (), (), gaps)._expanded(values)
        x = np.where(np.isnan(x).all(0), 0, x)
        deviation = np.where(is_flag, FLAG_DEVIATION, np.nanstd(x, 0)) * (np.nanmax(x, 0) > np.nanmin(x, 0))
        return Rows(features, tuple(np.nanmean(x, 0).tolist()), tuple(deviation.tolist()), gaps)

    @property
    def shape(self) -> tuple[int]:
        return (sum(len(feature.levels) or 1 for feature in self.features) + len(self.gaps),)

    def unscaled(self, values: np.ndarray) -> np.ndarray:
        """From `[n, features]` values, with or without their target."""
        x, _ = self._expanded(values)
        return np.where(np.isnan(x), self.mean[: x.shape[1]], x)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        x = self.unscaled(values)
        deviation = np.array(self.deviation[: x.shape[1]])
        return ((x - self.mean[: x.shape[1]]) / np.where(deviation > 0, deviation, np.inf)).astype(np.float32)

    def _expanded(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs, and which of them are flags of 0 and 1. A level that is not known is a missing one."""
        own, target = np.split(values, [len(self.features)], 1)
        flags = [
            np.where(own[:, [i]] == -1, np.nan, own[:, [i]] == np.arange(len(feature.levels)))
            for i, feature in enumerate(self.features)
            if feature.levels
        ]
        numbers = own[:, [not feature.levels for feature in self.features]]
        x = np.hstack([numbers, *flags, np.isnan(own[:, list(self.gaps)]), target])
        at = np.arange(x.shape[1])
        return np.ascontiguousarray(x), (at >= numbers.shape[1]) & (at < x.shape[1] - target.shape[1])


class Arrays(msgspec.Struct, frozen=True, tag="arrays"):
    """Examples that are used as they are, such as tokens."""

    shape: tuple[int, ...]


class Texts(msgspec.Struct, frozen=True, tag="texts"):
    """The text in a table's columns, which the run's backbone tokenises."""

    columns: tuple[str, ...]

    @property
    def shape(self) -> tuple[int]:
        return (1,)


Preparation = Pictures | Rows | Texts | Arrays


def _mostly_light(pictures: np.ndarray) -> np.ndarray:
    return np.count_nonzero(pictures > 127, axis=(1, 2, 3)) > math.prod(pictures.shape[1:]) / 2
