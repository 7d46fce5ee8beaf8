"""What a converter reads from a checkpoint, and the preprocessing that a pretrained network expects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError

LONGEST_STRIP = 100  # times as long as wide; resizing the short side of a longer one could fill the memory


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    arrays: dict[str, np.ndarray]
    json: Callable[[str], dict[str, Any]]  # reads another of its files


class Preprocessing(NamedTuple):
    """Resize the short side, crop the centre, and normalise each channel, exactly as the makers do."""

    short_side: int
    size: int
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    round_crop: bool = False  # torchvision rounds the crop's corner, and transformers rounds it down
    stretches: bool = False  # whether both sides are resized to `short_side`
    crops: bool = True

    def cropped(self, picture: np.ndarray) -> np.ndarray:
        """`uint8[size, size, 3]` from a `uint8[height, width, 3]` picture."""
        sides = picture.shape[1::-1]
        if max(sides) > LONGEST_STRIP * min(sides):
            raise InputError(f"A picture of {sides[0]} by {sides[1]} is over {LONGEST_STRIP} times as long as wide.")
        width, height = (self.short_side if self.stretches else self.short_side * side // min(sides) for side in sides)
        if width != height and not self.crops:
            raise InputError(
                f"This backbone neither crops nor stretches, so make this {sides[0]} by {sides[1]} picture square."
            )
        resized = Image.fromarray(picture).resize((width, height), self.resample)
        left, top = ((round if self.round_crop else int)((side - self.size) / 2) for side in (width, height))
        return np.asarray(resized.crop((left, top, left + self.size, top + self.size)))

    def normalised(self, x: Array) -> Array:
        """The network's input, from square pictures. Those of another size are resized first."""
        if x.ndim != 4 or x.shape[-1] not in (1, 3):
            raise InputError(f"A backbone takes [n, height, width, 1 or 3] pictures, not an array of shape {x.shape}.")
        x = jax.image.resize(as_inputs(x), (len(x), self.size, self.size, x.shape[-1]), "cubic")
        return (x - jnp.array(self.mean)) / jnp.array(self.std)
