"""Decoding many of a user's pictures, from files or from memory."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from metajax.core.errors import InputError, Problems
from metajax.data.benchmarks.archives import DAMAGE
from metajax.data.inputs import deep, images
from metajax.data.inputs.trees import Member

DECODED_AT_ONCE = 16
ALWAYS_8_BITS = (".jpg", ".jpeg", ".webp", ".gif", ".heic", ".heif", ".avif")  # as they are decoded


def decoded(
    files: Sequence[Any], display: images.Display, prepare: Callable[[np.ndarray], Any] = lambda picture: picture
) -> Iterator[Any]:
    """`prepare` of each picture. Those that cannot be read are named together."""

    def attempt(file: Any) -> Any:
        try:
            if not _is_file(file):
                return prepare(images.in_memory(file, display))
            picture = images.decode(io.BytesIO(file.read_bytes()), file, display=display)
        except InputError as error:
            return error
        except (*DAMAGE, RuntimeError) as error:  # RuntimeError is a zip with a password
            return InputError(f"{file} cannot be read: {error}")
        try:
            return prepare(picture)
        except InputError as error:
            return InputError(f"{file}: {error}")

    with Problems() as problems, ThreadPoolExecutor(min(DECODED_AT_ONCE, os.cpu_count() or 1)) as pool:
        for first in range(0, len(files), DECODED_AT_ONCE):
            for result in pool.map(attempt, files[first : first + DECODED_AT_ONCE]):
                if isinstance(result, InputError):
                    problems.found.append(str(result))
                elif not problems.found:
                    yield result
        if problems.found:
            raise InputError("Remove these files, or save them as JPEG or PNG.")


def display_for(files: Sequence[Any], known: images.Display | None = None) -> images.Display:
    """One scale for all the pictures of over 8 bits, unless one is `known` already."""
    if known and known != images.Display():
        return known
    spans = {name_of(file, i): span for i, file in enumerate(files) if (span := _span(file))}
    return images.Display(deep.common_levels(spans) if spans else None)


def name_of(file: Any, position: int) -> str:
    return str(file) if _is_file(file) else f"picture {position}"


def _span(file: Any) -> deep.Span | None:
    try:
        if not _is_file(file):
            samples = deep.of_image(file) if isinstance(file, Image.Image) else None
        elif file.name.lower().endswith(ALWAYS_8_BITS):
            return None
        else:
            with file.open("rb") as content:
                samples = deep.read(content)
        return samples.span() if samples else None
    except (*images.UNREADABLE, *DAMAGE):
        return None  # decoding will name it, with any others


def _is_file(item: Any) -> bool:
    return isinstance(item, Path | Member)
