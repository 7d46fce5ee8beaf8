"""Pictures as `uint8[height, width, channels]`."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from metajax.errors import InputError

WHITE = (255, 255, 255, 255)


def decode(file: Path | IO[bytes], name: object, grey: bool = False) -> np.ndarray:
    """A picture as a viewer shows it: upright, in 8 bits, and with any transparency flattened on white."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as a picture: {error}") from error
    if image.mode.startswith("I"):  # Pillow would clip 16 bits rather than scale them
        image = Image.fromarray(np.round(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    return pixels(image.convert("L" if grey else "RGB"))


def pixels(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """The picture as a square of that side, anti-aliased. The aspect ratio is not kept."""
    if image.shape[:2] == (size, size):
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    return pixels(picture.resize((size, size), Image.Resampling.LANCZOS))


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """`[n, height, width, 1 or 3]` pictures as grey (1) or colour (3)."""
    if images.shape[-1] == channels:
        return images
    if channels == 3:
        return images.repeat(3, -1)
    return np.stack([pixels(Image.fromarray(image).convert("L")) for image in images])
