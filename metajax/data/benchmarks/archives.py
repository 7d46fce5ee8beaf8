"""Official downloads: found in `METAJAX_ARCHIVES` or fetched, and never kept unless they can be read."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from metajax.core.cache_folder import cache_folder
from metajax.core.errors import InputError, first_line

T = TypeVar("T")
DAMAGE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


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
    with nullcontext(local) if (local := local_copy(name)) else _downloaded(url, name) as path:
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


@contextmanager
def _downloaded(url: str, name: str) -> Iterator[Path]:
    """A download that stalls or drops is retried. If it fails all the same, the next call goes on from there."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.file_download import http_get  # it takes any address, and sends no credentials

    (folder := cache_folder() / "downloads").mkdir(parents=True, exist_ok=True)
    path = folder / name
    with FileLock(folder / f"{name}.lock"):
        try:
            with path.open("ab") as file:
                http_get(url, file, resume_size=file.tell(), displayed_filename=name)
        except Exception as error:  # each HTTP client has errors of its own
            if isinstance(error, HfHubHTTPError):  # refused, perhaps for the part that is already here
                path.unlink()
            raise InputError(
                f"Could not download {url}: {first_line(error)} Try again, or put {name} in a folder and name that in "
                "METAJAX_ARCHIVES."
            ) from error
        try:
            yield path
        finally:
            path.unlink()
