"""Official downloads: found in `METAJAX_ARCHIVES` or fetched, and never kept unless they can be read."""

import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

import platformdirs
from tqdm import tqdm

from metajax.core.errors import InputError

T = TypeVar("T")
DAMAGE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, tarfile.TarError, zlib.error)
TIMEOUT_SECONDS = 60


def cache_folder() -> Path:
    return Path(os.environ.get("METAJAX_CACHE") or platformdirs.user_cache_path("metajax")).expanduser()


def local_copy(name: str) -> Path | None:
    """The file or folder of that name in `METAJAX_ARCHIVES`, if there is one."""
    folder = os.environ.get("METAJAX_ARCHIVES")
    if not folder:
        return None
    if not Path(folder).expanduser().is_dir():
        raise InputError(f"METAJAX_ARCHIVES is {folder}, which is not a folder.")
    path = Path(folder).expanduser() / name
    return path if path.exists() else None


def read_archive(url: str, parse: Callable[[Path], T]) -> T:
    """`parse` of the file at `url`. Only its decoded contents are ever cached, and not by this function."""
    name = url.rsplit("/", 1)[-1]
    with tempfile.TemporaryDirectory() as scratch:
        local = local_copy(name)
        path = local or _download(url, Path(scratch) / name)
        try:
            return parse(path)
        except DAMAGE as error:
            with path.open("rb") as file:
                start = file.read(200).lstrip()
            cause = "it is empty" if not start else "it is an HTML page" if start[:1] == b"<" else None
            raise InputError(
                f"{local or url} is not the {name} that was expected: "
                f"{cause or f'it is truncated or damaged ({error})'}. Nothing was cached."
            ) from error


def _download(url: str, path: Path) -> Path:
    advice = f"Try again, or put {path.name} in a folder and name that in METAJAX_ARCHIVES."
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            expected = response.length
            with tqdm.wrapattr(response, "read", total=expected, desc=path.name, disable=None) as stream:
                shutil.copyfileobj(stream, file)
    except (OSError, HTTPException) as error:
        raise InputError(f"Could not download {url}: {error}. {advice}") from error
    if expected and path.stat().st_size != expected:
        raise InputError(f"The download of {url} was truncated at {path.stat().st_size} of {expected} bytes. {advice}")
    return path
