"""Each data set is decoded once, into arrays that load without tensorflow-datasets."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

import numpy as np
from filelock import FileLock

from metajax.data import images
from metajax.data.archives import cache_folder
from metajax.data.classes import Classes, by_class
from metajax.data.sources import Record
from metajax.errors import InputError

LAYOUT = 1  # raise it when decoding changes, and the arrays are made again
MIXED_SIZE = 84  # the side for a set whose pictures differ in size
FIELDS = ("x", "names", "counts", "splits", "groups")


def decoded(name: str, size: int | None, records: Callable[[], Iterable[Record]]) -> tuple[Classes, np.ndarray]:
    """A set's classes, and the official split of each example. `size` is the side to resize pictures to."""
    folder = cache_folder() / f"arrays-{LAYOUT}" / f"{quote(name, safe='')}-{size or 'native'}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):  # several runs may start at once
            if not folder.exists():
                _write(folder, _arrays(records(), size))
    try:
        x, names, counts, splits, groups = (np.load(folder / f"{field}.npy", mmap_mode="r") for field in FIELDS)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"The cached arrays in {folder} are damaged ({error}). Delete that folder.") from error
    ids, groups = np.arange(len(names)), groups if len(groups) else None
    return Classes(x, np.array(counts), tuple(map(str, names)), ids, groups=groups), splits


def _arrays(records: Iterable[Record], size: int | None) -> tuple[np.ndarray, ...]:
    kept: list[Record] = []
    for record in records:
        if size is None and kept and record.image.shape != kept[0].image.shape:
            size = MIXED_SIZE
            kept = [_resized(earlier, size) for earlier in kept]
        kept.append(_resized(record, size) if size else record)
    # Ordered by content, so that episodes do not depend on how an archive was packed.
    kept.sort(key=lambda record: (record.name, record.digest()))
    splits, names, pictures, groups = zip(*kept, strict=True)
    classes = by_class(np.stack(pictures), names, groups if any(groups) else None)
    return (
        classes.x,
        np.array(classes.names),
        classes.counts,
        np.array(splits),
        np.array(() if classes.groups is None else classes.groups),
    )


def _resized(record: Record, size: int) -> Record:
    if record.image.ndim != 3 or record.image.dtype != np.uint8:
        raise InputError(f"Only pictures can be resized, not {record.image.dtype} of shape {record.image.shape}.")
    return record._replace(image=images.resize(record.image, size))


def _write(folder: Path, arrays: Iterable[np.ndarray]) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        complete = Path(scratch) / "arrays"
        complete.mkdir()
        for field, array in zip(FIELDS, arrays, strict=True):
            np.save(complete / f"{field}.npy", array)
        complete.rename(folder)
