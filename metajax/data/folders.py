"""A user's own pictures: a folder for each class, in a folder or a zip file."""

import hashlib
import io
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from metajax.data import images
from metajax.data.archives import DAMAGE
from metajax.data.classes import Classes, Dataset, held_out
from metajax.data.sources import Record
from metajax.errors import InputError

SIZE = 84
LARGEST_ZIP = 64 * 2**30  # unpacked bytes
LARGEST_FILE = 2**30
LEFTOVERS = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}
# Notes and sidecars. Any other file must be a picture, so that none is dropped unannounced.
NOT_PICTURES = {".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".pdf"}
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"test": "test", "testing": "test"}


def signature(path: Path) -> str:
    """Changes when a file is added, removed, renamed or saved again."""
    files = _files(path) if path.is_dir() else [path]
    listing = [(str(file.absolute()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:24]


def records(path: Path, per_class: int | None = None) -> Iterator[Record]:
    """Every picture, at any depth within its class's folder. Those that cannot be read are named together."""
    failures, kept = [], Counter[str]()
    for split_name, name, file in _listing(path):
        if kept[name] == per_class:
            continue
        kept[name] += 1
        try:
            yield Record(split_name, name, images.decode(io.BytesIO(file.read_bytes()), file))
        except InputError as error:
            failures.append(str(error))
        except (*DAMAGE, RuntimeError) as error:  # RuntimeError is a zip with a password
            failures.append(f"{file} cannot be read: {error}")
    if failures:
        raise InputError("\n".join([*failures, "Remove these files, or save them as JPEG or PNG."]))


def split(classes: Classes, origins: np.ndarray) -> Dataset:
    """The user's train, val and test folders if they hold different classes, and otherwise `held_out`."""
    names = {
        part: [classes.names[i] for i in np.unique(classes.labels[origins == part])]
        for part in ("train", "val", "test")
    }
    if sum(map(len, names.values())) == len(classes.names) and (names["val"] or names["test"]):
        return Dataset(classes, names["val"], names["test"])
    return held_out(classes)


def _listing(path: Path) -> list[tuple[str, str, Any]]:
    root = path if path.is_dir() else _open_zip(path)
    while len(inside := _visible(root)) == 1 and _subfolders(inside[0]):
        if inside[0].name.casefold() in SPLITS:
            break
        root = inside[0]  # a zip file usually wraps everything in one folder
    parts = [(SPLITS.get(child.name.casefold()), child) for child in inside]
    if not all(part and _subfolders(child) for part, child in parts):
        if any(part and _subfolders(child) for part, child in parts):
            found = ", ".join(child.name for child in inside)
            raise InputError(f"{root} mixes split folders with others ({found}). Name the folder of classes itself.")
        parts = [("train", root)]
    listing = []
    for part, parent in parts:
        for folder in _visible(parent):
            if not folder.is_dir():
                raise InputError(f"{folder} is in no class's folder. Move it into one, or out of {parent}.")
            if not (files := _files(folder)):
                raise InputError(f"The class folder {folder} has no pictures.")
            listing += [(str(part), _class_name(folder), file) for file in files]
    if not listing:
        raise InputError(f"{path} has no folders of pictures.")
    return listing


def _open_zip(path: Path) -> zipfile.Path:
    try:
        # Several archivers write UTF-8 names without saying so.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise InputError(f"{path} is neither a folder nor a zip file with UTF-8 names ({error}).") from error
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > LARGEST_ZIP or max(sizes, default=0) > LARGEST_FILE:
        limits = f"{LARGEST_ZIP >> 30} GiB in all and {LARGEST_FILE >> 30} GiB a file"
        raise InputError(f"{path} unpacks to more than the limits of {limits}.")
    return zipfile.Path(archive)


def _class_name(folder: Any) -> str:
    return unicodedata.normalize("NFC", folder.name)


def _visible(folder: Any) -> list[Any]:
    return sorted(
        (
            child
            for child in folder.iterdir()
            if not (child.name.startswith(".") or child.name.casefold() in LEFTOVERS)
            and (child.is_dir() or Path(child.name).suffix.casefold() not in NOT_PICTURES)
        ),
        key=lambda child: child.name,
    )


def _subfolders(entry: Any) -> list[Any]:
    return [child for child in _visible(entry) if child.is_dir()] if entry.is_dir() else []


def _files(folder: Any) -> list[Any]:
    return [file for child in _visible(folder) for file in (_files(child) if child.is_dir() else [child])]
