"""Where metajax keeps what it can make again, and how that is kept within bounds."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("METAJAX_CACHE") or platformdirs.user_cache_path("metajax")).expanduser()


def trim(entries: Iterable[Path], most_bytes: int) -> None:
    """Delete the files or folders that were used longest ago, until the rest fit."""
    found = []
    for entry in entries:
        with suppress(OSError):  # another process is trimming too
            stats = [path.stat() for path in (entry.rglob("*.*") if entry.is_dir() else [entry])]
            used = max((max(stat.st_atime, stat.st_mtime) for stat in stats), default=0)
            found.append((used, sum(stat.st_size for stat in stats), entry))
    for _, size, entry in sorted(found, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            remove(entry)


def remove(entry: Path) -> None:
    """One that is in use on Windows stays, until the next time."""
    with suppress(OSError):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
