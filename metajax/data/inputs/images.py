"""Pictures as `uint8[height, width, channels]`."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from metajax.core.errors import InputError

WHITE = (255, 255, 255, 255)


def decode(file: Path | IO[bytes], name: object, grey: bool = False) -> np.ndarray:
    """A picture as a viewer shows it: upright, in 8 bits, and with any transparency flattened on white."""
    try:
        with Image.open(file) as stored:
            return _as_shown(stored, grey)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as a picture: {error}") from error


def in_memory(picture: Image.Image | np.ndarray) -> np.ndarray:
    """`decode` for a Pillow image, or for a `uint8` array with 1, 3 or 4 channels."""
    if isinstance(picture, Image.Image):
        return _as_shown(picture, False)
    array = np.atleast_3d(picture)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise InputError(f"A picture is uint8[height, width, channels], not {array.dtype}{list(array.shape)}.")
    return _as_shown(Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array), False)


def _as_shown(stored: Image.Image, grey: bool) -> np.ndarray:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits rather than scale them
        image = Image.fromarray(np.round(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    return pixels(image.convert("L" if grey else "RGB"))


def pixels(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def resize(image: np.ndarray, size: int | tuple[int, ...]) -> np.ndarray:
    """The picture with that side, or that height and width, anti-aliased. The aspect ratio is not kept."""
    height, width = (size, size) if isinstance(size, int) else size
    if image.shape[:2] == (height, width):
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    return pixels(picture.resize((width, height), Image.Resampling.LANCZOS))


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """`[n, height, width, 1 or 3]` pictures as grey (1) or colour (3)."""
    if images.shape[-1] == channels:
        return images
    if channels == 3:
        return np.repeat(images, 3, -1)
    return np.stack([pixels(Image.fromarray(image).convert("L")) for image in images])
