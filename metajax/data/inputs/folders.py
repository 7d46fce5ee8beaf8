"""A user's own pictures: a folder for each class, in a folder or a zip file."""

import functools
import hashlib
import io
import itertools
import os
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metajax.core.errors import InputError
from metajax.data.benchmarks.archives import DAMAGE
from metajax.data.benchmarks.official import Record
from metajax.data.classes import Classes, Dataset, held_out
from metajax.data.inputs import images

SIZE = 84
DECODED_AT_ONCE = 16
TOLERATED_CONTRADICTIONS = 0.002  # as a share of the pictures
LARGEST_ZIP = 64 * 2**30  # unpacked bytes
LARGEST_FILE = 2**30
LEFTOVERS = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}
# Notes and sidecars. Any other file must be a picture, so that none is dropped unannounced.
NOT_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".pdf"}
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"test": "test", "testing": "test"}

Tree = dict[str, Any]  # a folder: its files and folders by name


class Item(NamedTuple):
    split: str
    name: str  # of its class
    file: Any  # has `read_bytes`


def signature(path: Path) -> str:
    """Changes when a file is added, removed, renamed or saved again."""
    files = _files(_folder_tree(path)) if path.is_dir() else [path]
    listing = [(str(file.absolute()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:24]


def records(path: Path, per_class: int | None = None) -> Iterator[Record]:
    """Every picture, at any depth within its class's folder."""
    seen, wanted = Counter[str](), []
    for item in listing(path):
        seen[item.name] += 1
        if per_class is None or seen[item.name] <= per_class:
            wanted.append(item)
    digests = []
    for item, picture in zip(wanted, pictures([item.file for item in wanted]), strict=True):
        digests.append(hashlib.sha256(picture.tobytes()).digest())
        yield Record(item.split, item.name, picture)
    name_contradictions(wanted, digests)


def name_contradictions(items: Sequence[Item], contents: Sequence[bytes]) -> None:
    """Refuse pictures that are in two classes. A large set nearly always has a few, which get a warning."""
    first: dict[bytes, Item] = {}
    pairs = [(first.setdefault(content, item), item) for item, content in zip(items, contents, strict=True)]
    if lines := [f"{a.file} and {b.file} are the same picture, in two classes." for a, b in pairs if a.name != b.name]:
        message = "\n".join([*lines[:20], *[f"So are {len(lines) - 20} more pairs."] * (len(lines) > 20)])
        if len(lines) > TOLERATED_CONTRADICTIONS * len(items):
            raise InputError(f"{message}\nRemove one of each pair.")
        warnings.warn(message, stacklevel=2)


def pictures(files: Sequence[Any], prepare: Callable[[np.ndarray], Any] = lambda picture: picture) -> Iterator[Any]:
    """`prepare` of each picture, from a file or from memory. Those that cannot be read are named together."""

    def attempt(file: Any) -> Any:
        try:
            picture = images.decode(io.BytesIO(file.read_bytes()), file) if _is_file(file) else images.in_memory(file)
        except InputError as error:
            return error
        except (*DAMAGE, RuntimeError) as error:  # RuntimeError is a zip with a password
            return InputError(f"{file} cannot be read: {error}")
        try:
            return prepare(picture)
        except InputError as error:
            return InputError(f"{file}: {error}" if _is_file(file) else str(error))

    failures = []
    with ThreadPoolExecutor(min(DECODED_AT_ONCE, os.cpu_count() or 1)) as pool:
        for first in range(0, len(files), DECODED_AT_ONCE):
            for result in pool.map(attempt, files[first : first + DECODED_AT_ONCE]):
                if isinstance(result, InputError):
                    failures.append(str(result))
                elif not failures:
                    yield result
    if failures:
        raise InputError("\n".join([*failures, "Remove these files, or save them as JPEG or PNG."]))


def name_of(file: Any, position: int) -> str:
    return str(file) if _is_file(file) else f"picture {position}"


def _is_file(item: Any) -> bool:
    return hasattr(item, "read_bytes")


def files_in(path: Path) -> list[Any]:
    """The pictures at any depth of a folder or zip file, or else the file itself."""
    return _files(_tree(path)) if path.is_dir() or path.suffix.lower() == ".zip" else [path]


def split(classes: Classes, origins: np.ndarray) -> Dataset:
    """The user's train, val and test folders if they hold different classes.

    Folders that all hold the same classes split the examples, which says nothing of classes. Those are `held_out`.
    """
    parts = {
        part: [classes.names[i] for i in np.unique(classes.labels[origins == part])]
        for part in ("train", "val", "test")
    }
    if not parts["val"] + parts["test"]:
        return held_out(classes)
    if all(len(names) in (0, len(classes.names)) for names in parts.values()) and parts["train"]:
        warnings.warn("The split folders hold the same classes, so they are merged and split by class.", stacklevel=3)
        return held_out(classes)
    for (one, names), (other, others) in itertools.combinations(parts.items(), 2):
        if shared := sorted(set(names) & set(others)):
            raise InputError(
                f"The class {shared[0]!r} is in both the {one} and the {other} folder. Held-out classes must be new: "
                "keep each class in one of them, or name the train folder alone as the data."
            )
    return Dataset(classes, parts["val"], parts["test"])


def listing(path: Path) -> list[Item]:
    root = _tree(path)
    while len(root) == 1 and _has_subfolders(*root.values()) and next(iter(root)).casefold() not in SPLITS:
        (root,) = root.values()  # a zip file usually wraps everything in one folder
    parts = [
        (SPLITS[name.casefold()], tree)
        for name, tree in root.items()
        if name.casefold() in SPLITS and _has_subfolders(tree)
    ]
    if 0 < len(parts) < len(root):
        raise InputError(f"{path} mixes split folders with others: {', '.join(root)}. Name the folder of classes.")
    items = []
    for part, classes in parts or [("train", root)]:
        for name, tree in classes.items():
            if not isinstance(tree, dict):
                raise InputError(f"{tree} is in no class's folder. Move it into one, or remove it.")
            if not (files := _files(tree)):
                raise InputError(f"In {path}, the class folder {name} has no pictures.")
            items += [Item(part, unicodedata.normalize("NFC", name), file) for file in files]
    if not items:
        raise InputError(f"{path} has no folders of pictures.")
    return items


def _tree(path: Path) -> Tree:
    return _folder_tree(path) if path.is_dir() else _zip_tree(path)


def _folder_tree(folder: Path) -> Tree:
    children = [child for child in sorted(folder.iterdir()) if _wanted(child.name, child.is_dir())]
    return {child.name: _folder_tree(child) if child.is_dir() else child for child in children}


def _zip_tree(path: Path) -> Tree:
    try:
        # Several archivers write UTF-8 names without saying so.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise InputError(f"{path} is neither a folder nor a zip file with UTF-8 names ({error}).") from error
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > LARGEST_ZIP or max(sizes, default=0) > LARGEST_FILE:
        limits = f"{LARGEST_ZIP >> 30} GiB in all and {LARGEST_FILE >> 30} GiB a file"
        raise InputError(f"{path} unpacks to more than the limits of {limits}.")
    root: Tree = {}
    for member in sorted(archive.namelist()):
        *parents, name = member.replace("\\", "/").split("/")  # a folder's own entry ends in an empty name
        if all(_wanted(parent, True) for parent in parents):
            tree = functools.reduce(lambda tree, parent: tree.setdefault(parent, {}), parents, root)
            if name and _wanted(name, False):
                tree[name] = _Member(archive, member)
    return root


class _Member(NamedTuple):
    archive: zipfile.ZipFile
    name: str

    def read_bytes(self) -> bytes:
        return self.archive.read(self.name)

    def __str__(self) -> str:
        return f"{self.name} in {self.archive.filename}"


def _wanted(name: str, is_folder: bool) -> bool:
    leftover = name.startswith(".") or name.casefold() in LEFTOVERS
    return not leftover and (is_folder or Path(name).suffix.casefold() not in NOT_PICTURES)


def _has_subfolders(tree: Any) -> bool:
    return isinstance(tree, dict) and any(isinstance(child, dict) for child in tree.values())


def _files(tree: Any) -> list[Any]:
    return [file for child in tree.values() for file in _files(child)] if isinstance(tree, dict) else [tree]
