"""Pictures of over 8 bits a sample, as microscopes and thermal cameras write them, and their one scale of grey."""

from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from metajax.core.errors import InputError

TIFF, PNG = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\x89PNG"
OUTLIERS = 0.001  # the share of a picture's samples at each end, such as hot pixels, that does not set the scale
Levels = tuple[float, float]  # the samples that are shown as black and as white


class Span(NamedTuple):
    darkest: float
    lightest: float
    is_float: bool

    @property
    def is_fraction(self) -> bool:
        return self.is_float and self.darkest >= -0.01 and self.lightest <= 1.01


class Deep(NamedTuple):
    samples: np.ndarray  # [height, width, grey or red, green and blue, and perhaps alpha]
    profile: bytes | None = None
    orientation: object = 1
    white_is_zero: bool = False

    @property
    def colours(self) -> np.ndarray:
        return self.samples[..., : 1 if self.samples.shape[-1] < 3 else 3]

    def span(self) -> Span:
        if not (finite := self.colours[np.isfinite(self.colours)]).size:
            raise InputError("none of its samples is a number")
        darkest, lightest = np.quantile(finite, [OUTLIERS, 1 - OUTLIERS], method="nearest").tolist()
        if darkest == lightest:  # a few marks on a plain ground
            darkest, lightest = finite.min().item(), finite.max().item()
        return Span(darkest, lightest, finite.dtype.kind == "f")

    def in_8_bits(self, levels: Levels | None) -> Image.Image:
        """On the scale of `levels`, or else on its own."""
        span = self.span()
        black, white = levels or common_levels({"": span})
        if span.darkest < span.lightest and (span.lightest < 2 * black - white or span.darkest > 2 * white - black):
            raise InputError(
                f"its samples run from {span.darkest:g} to {span.lightest:g}, but those of the examples from "
                f"{black:g} to {white:g}"
            )
        shown = np.nan_to_num((self.colours.astype(float) - black) / (white - black))
        alpha = self.samples[..., shown.shape[-1] :]
        opaque = 1 if span.is_float else np.iinfo(alpha.dtype).max
        shown = np.dstack([1 - shown if self.white_is_zero else shown, alpha / opaque])
        shown = np.round(255 * shown.clip(0, 1)).astype(np.uint8)
        return Image.fromarray(shown[..., 0] if shown.shape[-1] == 1 else shown)


def common_levels(spans: Mapping[str, Span]) -> Levels:
    """The type's own range if the pictures, by name, fill at least half of it, or else the range that they fill."""
    black, white = min(span.darkest for span in spans.values()), max(span.lightest for span in spans.values())
    fractions = [name for name, span in spans.items() if span.is_fraction]
    others = {name: span for name, span in spans.items() if not span.is_fraction}
    if fractions and (apart := [name for name, span in others.items() if span.darkest > 2 or not span.is_float]):
        raise InputError(
            f"{fractions[0]} has samples from 0 to 1, and {apart[0]} up to {others[apart[0]].lightest:g}. One scale "
            "cannot show both. Save all the pictures in the same unit."
        )
    for top in [255, 65_535] if others else [1]:
        if (black >= 0 or not others) and (white <= top or not others) and (white - black >= top / 2 or white == black):
            return 0, top
    return black, max(white, np.nextafter(black, np.inf).item())


def read(file: IO[bytes]) -> Deep | None:
    """None for an ordinary picture. A stack of pages is refused, since a viewer shows only one of them."""
    start = file.read(25)
    file.seek(0)
    if start[:4] in TIFF:
        return _tiff(file)
    with Image.open(file) as image:
        if not (start[:4] == PNG and start[24] == 16):
            return of_image(image)
        import imagecodecs  # Pillow keeps only 8 bits of a colour

        profile, orientation = image.info.get("icc_profile"), image.getexif().get(ExifTags.Base.Orientation)
        file.seek(0)
        return Deep(np.atleast_3d(imagecodecs.png_decode(file.read())), profile, orientation)


def of_image(image: Image.Image) -> Deep | None:
    if not image.mode.startswith(("I", "F")):
        return None
    samples = np.atleast_3d(np.asarray(image))
    return Deep(samples, image.info.get("icc_profile"), image.getexif().get(ExifTags.Base.Orientation))


def _tiff(file: IO[bytes]) -> Deep | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        pages = sum(not (each.aspage().is_reduced or each.aspage().is_mask) for each in tiff.pages)
        colours = 1 if page.photometric < 2 else 3
        has_alpha = page.samplesperpixel == colours + 1 and (colours == 3 or any(page.extrasamples))
        bands = page.samplesperpixel if page.photometric <= 2 and page.samplesperpixel > colours + has_alpha else 1
        if (count := max(pages, bands, page.imagedepth)) > 1:
            raise InputError(f"it is a stack of {count} pictures. Save each, or their projection, as a file")
        if page.photometric > 2 or (page.bitspersample <= 8 and page.sampleformat == 1):
            return None
        if Image.MAX_IMAGE_PIXELS and page.imagewidth * page.imagelength > 2 * Image.MAX_IMAGE_PIXELS:
            raise InputError(f"its size exceeds limit of {2 * Image.MAX_IMAGE_PIXELS} pixels")
        samples = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else np.atleast_3d(page.asarray())
        return Deep(samples, page.iccprofile, page.tags.valueof("Orientation"), page.photometric == 0)
