"""Examples that stay in a memory-mapped file, because they are too many for memory or for the device."""

import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from metajax.core.errors import InputError

VARIABLE, DEFAULT_GIGABYTES = "METAJAX_RESIDENT_GB", 2.0
BLOCK_BYTES = 2**24


@jax.tree_util.register_static
class OnDisk:
    """Some rows of a file, which index like an array."""

    def __init__(self, file: np.memmap, rows: np.ndarray) -> None:
        self.file, self.rows = file, rows
        self.shape, self.dtype, self.ndim = (len(rows), *file.shape[1:]), file.dtype, file.ndim

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.file[self.rows[index]])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def read(self, index: Array) -> Array:
        """`self[index]`, inside a compiled program."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        result = jax.ShapeDtypeStruct((*index.shape, *self.shape[1:]), dtype)
        fetch = lambda index: np.asarray(self[np.asarray(index)], dtype)  # noqa: E731
        return jax.pure_callback(fetch, result, index, vmap_method="expand_dims")

    def prefetch(self, index: np.ndarray) -> None:
        """Ask the system to read these rows in the background."""
        if not hasattr(mmap, "MADV_WILLNEED"):  # Windows
            return
        size = self.file.strides[0]
        first = self.file.ctypes.data - np.frombuffer(self.file._mmap, np.uint8, 1).ctypes.data  # type: ignore[attr-defined]
        for start in (first + size * self.rows[np.unique(index)]).tolist():
            self.file._mmap.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)  # type: ignore[attr-defined]


def take(x: Any, rows: np.ndarray | slice = slice(None)) -> Any:
    """`x[rows]`, left on disk if `x` is there and they are over METAJAX_RESIDENT_GB."""
    if isinstance(x, np.memmap):
        x = OnDisk(x, np.arange(len(x)))
    if not isinstance(x, OnDisk):
        return x[rows]
    chosen = OnDisk(x.file, x.rows[rows])
    return chosen if math.prod(chosen.shape) * x.dtype.itemsize > _resident_bytes() else chosen[:]


def blocks(x: Any) -> Iterator[np.ndarray]:
    """The rows in order, a few megabytes at a time."""
    step = max(1, BLOCK_BYTES // max(1, math.prod(x.shape[1:]) * x.dtype.itemsize))
    return (np.ascontiguousarray(x[first : first + step]) for first in range(0, len(x), step))


def _resident_bytes() -> float:
    try:
        return 2**30 * float(os.environ.get(VARIABLE) or DEFAULT_GIGABYTES)
    except ValueError as error:
        raise InputError(f"{VARIABLE} must be a number of gigabytes, not {os.environ[VARIABLE]!r}.") from error
