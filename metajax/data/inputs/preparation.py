"""How an input becomes what a model takes. A run stores one such value, which every command then uses."""

import math

import msgspec
import numpy as np

from metajax.data import disk
from metajax.data.inputs import images


class Pictures(msgspec.Struct, frozen=True, tag="pictures"):
    """Pictures of one size, grey or in colour."""

    shape: tuple[int, int, int]
    light_ink: bool  # whether the model knows only light marks on a dark ground, the reverse of how people draw

    @staticmethod
    def of(x: np.ndarray) -> "Pictures":
        """What makes other pictures like these training examples."""
        grey = x.shape[-1] == 1 and x.dtype == np.uint8
        return Pictures(x.shape[1:], grey and not any(_mostly_light(block).any() for block in disk.blocks(x)))  # type: ignore[arg-type]

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        """From one `uint8[height, width, 1 or 3]` picture."""
        picture = images.with_channels(picture[None], self.shape[-1])
        if self.light_ink and _mostly_light(picture)[0]:
            picture = 255 - picture
        return images.resize(picture[0], self.shape[:2])


class Rows(msgspec.Struct, frozen=True, tag="rows"):
    """A table's `features`, each brought to mean 0 and standard deviation 1. A regression's target comes last."""

    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @staticmethod
    def of(features: tuple[str, ...], x: np.ndarray) -> "Rows":
        return Rows(features, tuple(x.mean(0).tolist()), tuple(np.where(np.ptp(x, axis=0) > 0, x.std(0), 1).tolist()))

    @property
    def shape(self) -> tuple[int]:
        return (len(self.features),)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """From `[n, columns]` rows, with or without their target."""
        width = x.shape[1]
        return ((x - self.mean[:width]) / self.deviation[:width]).astype(np.float32)


class Arrays(msgspec.Struct, frozen=True, tag="arrays"):
    """Examples that are used as they are, such as tokens."""

    shape: tuple[int, ...]


Preparation = Pictures | Rows | Arrays


def _mostly_light(pictures: np.ndarray) -> np.ndarray:
    return np.count_nonzero(pictures > 127, axis=(1, 2, 3)) > math.prod(pictures.shape[1:]) / 2
