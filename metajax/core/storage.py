"""Trees of arrays on disk. Nothing is pickled, and a file is replaced whole or not at all."""

import errno
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from metajax.core.adapters import paths, pretrained
from metajax.core.errors import InputError
from metajax.core.types import Tree

FORMAT = 2  # of run folders and of weight files
PARTIAL = ".partial-"  # begins the name of a file that is being written, or that a kill left behind


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in any error, such as a full disk's."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` once the block has succeeded."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with writing(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, f"{json.dumps(value, indent=2)}\n".encode())


def check_format(found: Any, path: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise InputError(f"{path} has format {found}, and this metajax reads up to {FORMAT}. Upgrade metajax.")


def to_arrays(tree: Tree) -> dict[str, np.ndarray]:
    """The leaves by path, with random keys as their bits. Empty arrays and `Pretrained` weights are left out."""
    tree = jax.tree.map(lambda leaf, elsewhere: None if elsewhere else leaf, tree, pretrained(tree))
    leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]
    # safetensors would scramble an array that is not in C order.
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in zip(paths(tree), leaves, strict=True)}
    return {name: array for name, array in arrays.items() if array.size}


def from_arrays(arrays: dict[str, np.ndarray], template: Tree, source: Path) -> Tree:
    """The inverse of `to_arrays`, for a tree with the structure and shapes of `template`.

    `Pretrained` weights are the template's own.
    """
    unread = dict(arrays)

    def read(name: str, expected: Any, elsewhere: bool) -> Any:
        if elsewhere:
            return expected
        if not expected.size:
            return np.zeros(expected.shape, expected.dtype)
        array: Any = unread.pop(name, None)
        if array is not None and _is_key(expected):
            array = jax.random.wrap_key_data(array, impl=_key_kind(expected))
        if array is None or array.shape != expected.shape:
            found = "nothing" if array is None else f"shape {array.shape}"
            raise InputError(f"{source} does not fit: {name} needs shape {expected.shape}, but it has {found}.")
        return array

    leaves, structure = jax.tree.flatten(template)
    tree = jax.tree.unflatten(structure, map(read, paths(template), leaves, jax.tree.leaves(pretrained(template))))
    if unread:
        raise InputError(f"{source} does not fit: it also holds {next(iter(unread))}, which is not expected.")
    return tree


def within(arrays: dict[str, np.ndarray], path: str) -> dict[str, np.ndarray]:
    """The arrays of the subtree at `path`."""
    return {name.removeprefix(f"{path}/"): array for name, array in arrays.items() if name.startswith(f"{path}/")}


def save(path: Path, tree: Tree, **details: Any) -> None:
    """One safetensors file, with JSON `details` and the format version in its metadata."""
    arrays = to_arrays(tree)
    details = {"format": FORMAT, **details}
    metadata = {"metajax": json.dumps({**details, "crc32": checksum(arrays, details)})}
    with replacing(path) as partial:
        partial.touch()
        usual = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)  # with no copy in memory
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error
        partial.chmod(usual)  # safetensors makes it private


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the details that `save` wrote."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            details, names = json.loads(file.metadata()["metajax"]), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing, damaged or not a file that metajax saved ({error}).") from error
    check_format(details.get("format"), path)
    # Format 1's checksum covers only the arrays.
    if details.pop("crc32", None) != checksum(arrays, details if details["format"] > 1 else None):
        raise InputError(f"{path} is damaged: it does not match its checksum.")
    return arrays, details


def checksum(arrays: dict[str, np.ndarray], details: Any) -> int:
    """Of the arrays' contents and, if there are `details`, of those and of the arrays' names, shapes and types."""
    found = 0
    for name in sorted(arrays):
        found = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, found)
    if details is None:
        return found
    header = {name: [array.shape, array.dtype.name] for name, array in arrays.items()}
    # As it will be read back, with text for keys.
    return zlib.crc32(json.dumps(json.loads(json.dumps([header, details])), sort_keys=True).encode(), found)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_kind(key: Any) -> Any:
    """Its generator, such as threefry or rbg. `key` may be only a shape and a type."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), key)
    return found[0]
