"""Pictures as `uint8[height, width, channels]`."""

import functools
import io
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from metajax.core.errors import InputError
from metajax.data.inputs import deep

WHITE = (255, 255, 255, 255)
UPRIGHT = dict(enumerate(("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE"), 2))  # by EXIF orientation
UPRIGHT |= dict(enumerate(("ROTATE_270", "TRANSVERSE", "ROTATE_90"), 6))
UNREADABLE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, Image.DecompressionBombError)
pillow_heif.register_heif_opener()


class Display(msgspec.Struct, frozen=True):
    """How a file's samples become 8 bits of sRGB."""

    levels: deep.Levels | None = None  # for a set's pictures of more bits. Without them, each has its own
    as_stored: bool = False  # with no colour profile and no stretching, as the published benchmarks are read


AS_STORED = Display(as_stored=True)


def decode(file: Path | IO[bytes], name: object, grey: bool = False, display: Display = AS_STORED) -> np.ndarray:
    """A picture as a viewer shows it: upright, in 8 bits, and with any transparency flattened on white."""
    try:
        file = io.BytesIO(file.read_bytes()) if isinstance(file, Path) else file
        file.seek(0)
        if not display.as_stored and (samples := deep.read(file)):
            return _as_shown(samples.in_8_bits(display.levels), samples.profile, samples.orientation, grey)
        with Image.open(file) as stored:
            return _from_pillow(stored, display, grey)
    except UNREADABLE as error:
        raise unreadable(name, error) from error


def unreadable(name: object, error: Exception) -> InputError:
    cause = "it is damaged, or in no format that is known" if isinstance(error, Image.UnidentifiedImageError) else error
    return InputError(f"{name} cannot be read as a picture: {cause}.")


def in_memory(picture: Image.Image | np.ndarray, display: Display | None = None) -> np.ndarray:
    """`decode` for a Pillow image, or for a `uint8` array with 1, 3 or 4 channels."""
    if not isinstance(picture, Image.Image):
        array = np.atleast_3d(picture)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] not in (1, 3, 4) or not array.size:
            raise InputError(f"A picture is uint8[height, width, channels], not {array.dtype}{list(array.shape)}.")
        picture = Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
    return _from_pillow(picture, display or Display(), False)


def _from_pillow(image: Image.Image, display: Display, grey: bool) -> np.ndarray:
    image.load()  # which turns a TIFF upright already
    profile, orientation = image.info.get("icc_profile"), image.getexif().get(ExifTags.Base.Orientation)
    if samples := deep.of_image(image):
        image = samples.in_8_bits((0, 65_535) if display.as_stored else display.levels)
    return _as_shown(image, None if display.as_stored else profile, orientation, grey)


def _as_shown(image: Image.Image, profile: bytes | None, orientation: Any, grey: bool) -> np.ndarray:
    if orientation in UPRIGHT:
        image = image.transpose(Image.Transpose[UPRIGHT[orientation]])
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if profile and (transform := _to_srgb(profile, mode)):
        image = transform.apply((image.convert("RGBA") if alpha else image).convert(mode))
    if alpha:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image)
    return pixels(image.convert("L" if grey else "RGB"))


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to convert. Viewers pass over a profile that is damaged or of other channels."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            # Without its cache of the last colour, threads can share it.
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None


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
