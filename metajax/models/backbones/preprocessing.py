"""What a pretrained network expects of its pictures."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError

LONGEST_STRIP = 100  # times as long as wide; resizing the short side of a longer one could fill the memory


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

    def at_size(self, size: int | None) -> "Preprocessing":
        """The same part of each picture, at another resolution."""
        return self._replace(size=size, short_side=round(self.short_side * size / self.size)) if size else self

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


def from_processor(processor: dict[str, Any]) -> Preprocessing:
    """As the image processors of transformers read their settings, where a step is taken unless it is switched off."""

    def side(size: Any) -> int:
        sides = {*size.values()} if isinstance(size, dict) else {size}
        if len(sides) != 1:
            raise InputError(f"Only square inputs are supported, not {size}.")
        return sides.pop()

    if not processor.get("do_resize", True):
        raise InputError("This checkpoint takes each picture at its own size, which is not supported.")
    crops, normalises = (
        "crop_size" in processor and processor.get("do_center_crop", True),
        processor.get("do_normalize", True),
    )
    resized = side(processor["size"])
    # Pixels arrive from 0 to 1, so any other scale goes into the mean and deviation.
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalises else ([0.0] * 3, [1.0] * 3)
    return Preprocessing(
        resized,
        side(processor["crop_size"]) if crops else resized,
        processor.get("resample", Image.Resampling.BILINEAR),
        tuple(value / scale for value in mean),
        tuple(value / scale for value in std),
        stretches="height" in processor["size"] if isinstance(processor["size"], dict) else not crops,
        crops=crops,
    )
