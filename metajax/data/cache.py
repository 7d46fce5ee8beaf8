"""Each data set is decoded once, into arrays that load without tensorflow-datasets."""

import math
import os
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from filelock import FileLock

from metajax.core.cache_folder import cache_folder, remove, trim
from metajax.core.errors import InputError
from metajax.data.benchmarks.official import Record
from metajax.data.classes import Classes, by_class
from metajax.data.inputs import images

LAYOUT = 2  # raise it when decoding changes, and the arrays are made again
MIXED_SIZE = 84  # the side for a set whose pictures differ in size
OWN_PREFIX, MOST_OWN_BYTES = "folder-", 16 * 2**30  # of users' folders other than the one in use
FIELDS = ("x", "names", "counts", "splits", "groups")


class _Spooled(NamedTuple):
    name: str
    digest: bytes
    split: str
    group: str
    place: tuple[int, tuple[int, ...], np.dtype]  # in the temporary file, with the picture's shape and type


def decoded(
    name: str, size: int | None, records: Callable[[], Iterable[Record]], version: str = "only"
) -> tuple[Classes, np.ndarray]:
    """A set's classes, and the official split of each example.

    Args:
        size: the side to resize pictures to.
        version: changes when the set's files do. The arrays of a new version replace the old.
    """
    home = cache_folder() / f"arrays-{LAYOUT}" / f"{quote(name, safe='')}-{size or 'native'}"
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):  # several runs may start at once
        folder = home / version
        if folder.exists() and not _is_whole(folder):
            warnings.warn(f"The cached arrays in {folder} are damaged, and are made again.", stacklevel=2)
            remove(folder)
        if not folder.exists():
            remove(home)
            _write(folder, records(), size)
            others = (entry for entry in home.parent.glob(f"{OWN_PREFIX}*") if entry.is_dir() and entry != home)
            trim(others, MOST_OWN_BYTES)
        x, names, counts, splits, groups = (np.load(folder / f"{field}.npy", mmap_mode="r") for field in FIELDS)
    ids, groups = np.arange(len(names)), groups if len(groups) else None
    return Classes(x, np.array(counts), tuple(map(str, names)), ids, groups=groups), splits


def _checksum(folder: Path) -> bytes:
    found = 0
    for field in FIELDS:
        with (folder / f"{field}.npy").open("rb") as file:
            while block := file.read(2**22):
                found = zlib.crc32(block, found)
    return str(found).encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "crc32.txt").read_bytes() == _checksum(folder)
    except FileNotFoundError:
        return False


def _arrays(records: Iterable[Record], size: int | None, folder: Path) -> tuple[np.ndarray, ...]:
    """The fields after `x`, which is written as it goes, so that memory holds one picture at a time."""
    with tempfile.TemporaryFile(dir=folder) as spool:

        def read(start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            spool.seek(start)
            return np.frombuffer(spool.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

        def append(record: Record) -> _Spooled:
            place = spool.seek(0, os.SEEK_END), record.image.shape, record.image.dtype
            spool.write(record.image.tobytes())
            return _Spooled(record.name, record.digest(), record.split, record.group, place)

        kept: list[_Spooled] = []
        for record in records:
            if size is None and kept and record.image.shape != kept[0].place[1]:
                size = MIXED_SIZE
                kept = [append(_resized(Record(e.split, e.name, read(*e.place), e.group), size)) for e in kept]
            kept.append(append(_resized(record, size) if size else record))
        # Ordered by content, so that episodes do not depend on how an archive was packed.
        kept.sort(key=lambda entry: entry[:2])
        names, _, splits, groups, places = zip(*kept, strict=True)
        _, shape, dtype = places[0]
        if any(place[1:] != (shape, dtype) for place in places):
            raise InputError("The examples differ in their channels or their type.")
        with (folder / "x.npy").open("wb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (len(kept), *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(read(*place).data for place in places)
    classes = by_class(np.zeros((len(kept), 0), bool), names, groups if any(groups) else None)
    return np.array(classes.names), classes.counts, np.array(splits), np.array(classes.groups if any(groups) else ())


def _resized(record: Record, size: int) -> Record:
    if record.image.ndim != 3 or record.image.dtype != np.uint8:
        raise InputError(f"Only pictures can be resized, not {record.image.dtype} of shape {record.image.shape}.")
    return record._replace(image=images.resize(record.image, size))


def _write(folder: Path, records: Iterable[Record], size: int | None) -> None:
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        complete = Path(scratch) / "arrays"
        complete.mkdir()
        try:
            for field, array in zip(FIELDS[1:], _arrays(records, size, complete), strict=True):
                np.save(complete / f"{field}.npy", array)
            (complete / "crc32.txt").write_bytes(_checksum(complete))
        except OSError as error:
            raise OSError(error.errno, f"Could not prepare {folder}: {error.strerror or error}") from error
        complete.rename(folder)
