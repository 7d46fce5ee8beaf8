"""A user's own labelled pictures, in a folder or a zip file: a folder for each class, or a table of labels."""

import hashlib
import itertools
import logging
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from metajax.core.errors import InputError
from metajax.core.tabulate import some_of
from metajax.data.benchmarks.official import Record
from metajax.data.classes import Classes, Dataset, held_out
from metajax.data.inputs import images, label_tables, pictures, table_files, texts, trees
from metajax.data.inputs.columns import Columns
from metajax.data.inputs.label_tables import SPLITS, Index, Item
from metajax.data.inputs.tables import Table
from metajax.data.inputs.trees import Tree

SIZE = 84
TOLERATED_CONTRADICTIONS = 0.002  # as a share of the pictures
log = logging.getLogger(__name__)


def listing(path: Path, columns: Columns | None = None) -> list[Item]:
    """The labelled pictures in a folder or a zip file, or those that a table names."""
    columns = columns or Columns()
    if not path.exists():
        raise InputError(f"There is no folder or file {path}.")
    if table_files.is_table(path):
        table = table_files.read(path, columns.sheet)
        if not (found := _around(table, path, columns)):
            raise InputError(f"{path} names no pictures that are beside it.")
        return label_tables.items(table, *found, (), "train", columns)
    whole = trees.read(path)
    root, others = trees.only_pictures(whole)
    files = trees.flat(root)
    index = Index(files) if any(map(table_files.is_table, others)) else None
    tables = _tables_in(whole, index, columns) if index else {}
    trees.say_skipped([file for file in others if str(file) not in {table.file for table, _ in tables.values()}])
    if not (index and tables):
        if any(columns):
            raise InputError(f"Only a table has columns, and {path} has none that names its pictures.")
        return _by_folder(root, path)
    if not any(columns) and (items := _by_folder_beside(tables, index, root, path)):
        return items
    items = _by_tables(tables, index, columns)
    trees.say_skipped(sorted(set(files.values()) - {item.file for item in items}, key=str), "no label")
    return items


def table_of_rows(path: Path, columns: Columns) -> Table | None:
    """The table at `path`, unless there is none, or it only labels pictures. A folder of texts is a table too."""
    if not table_files.is_table(path):
        return texts.folder_as_table(path)
    table = table_files.read(path, columns.sheet)
    return None if _around(table, path, columns) else table


def files_in(path: Path) -> list[Any]:
    """The pictures at any depth of a folder or zip file, or else the file itself."""
    if not (path.is_dir() or path.suffix.lower() == ".zip"):
        return [path]
    root, others = trees.only_pictures(trees.read(path))
    trees.say_skipped(others)
    return list(trees.flat(root).values())


def signature(items: Sequence[Item], display: images.Display) -> str:
    """Changes when a file is added, removed, renamed, labelled anew or saved again."""
    stats = (item.file.stat() for item in items)
    found = [(*map(str, item), stat.st_size, stat.st_mtime_ns) for item, stat in zip(items, stats, strict=True)]
    return hashlib.sha256(repr((found, display)).encode()).hexdigest()[:24]


def records(items: Sequence[Item], display: images.Display, per_class: int | None = None) -> Iterator[Record]:
    seen, wanted = Counter[str](), []
    for item in items:
        seen[item.name] += 1
        if per_class is None or seen[item.name] <= per_class:
            wanted.append(item)
    digests = []
    for item, picture in zip(wanted, pictures.decoded([item.file for item in wanted], display), strict=True):
        digests.append(hashlib.sha256(picture.tobytes()).digest())
        yield Record(item.split, item.name, picture, item.group)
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


def _by_folder(root: Tree, path: Path) -> list[Item]:
    """Every picture, at any depth within its class's folder."""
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
                raise InputError(
                    f"{tree} is in no class's folder. Make a folder for each class, or add a table of labels."
                )
            if not (files := trees.flat(tree).values()):
                raise InputError(f"In {path}, the class folder {name} has no pictures.")
            items += [Item(part, unicodedata.normalize("NFC", name), file) for file in files]
    if not items:
        raise InputError(f"{path} has no folders of pictures.")
    return items


def _has_subfolders(tree: Any) -> bool:
    return isinstance(tree, dict) and any(isinstance(child, dict) for child in tree.values())


Tables = dict[tuple[str, ...], tuple[Table, str]]  # by their place, each with its column of file names


def _tables_in(whole: Tree, index: Index, columns: Columns) -> Tables:
    found = {}
    for at, file in trees.flat(whole).items():
        if table_files.is_table(file):
            with suppress(InputError):  # it is then skipped and counted, as any other file
                table = table_files.read(file, columns.sheet)
                if len(table.cells) > 1 and (files := label_tables.column_of_files(table, index, columns)):
                    found[at] = table, files
    return found


def _by_tables(tables: Tables, index: Index, columns: Columns) -> list[Item]:
    """One table, or one for each split, whose name or folder says which."""
    splits = {}
    for at in tables:
        words = [*at[:-1], *at[-1].replace("-", ".").replace("_", ".").split(".")]
        splits[at] = next((SPLITS[word.casefold()] for word in reversed(words) if word.casefold() in SPLITS), "")
    if len(tables) > 1 and ("" in splits.values() or len(set(splits.values())) < len(tables)):
        raise InputError(f"Several tables name the pictures: {some_of([t for t, _ in tables.values()])}. Give one.")
    return [
        item
        for at, (table, files) in tables.items()
        for item in label_tables.items(
            table, files, index, at[:-1], splits[at] if len(tables) > 1 else "train", columns
        )
    ]


def _by_folder_beside(tables: Tables, index: Index, root: Tree, path: Path) -> list[Item] | None:
    """The classes of the folders, if the pictures are sorted into some, and no table says otherwise."""
    try:
        items = _by_folder(root, path)
    except InputError:
        return None
    folders = {item.file: item.name for item in items}
    if len(names := set(folders.values())) < 2 or all(name.casefold() in SPLITS for name in names):
        return None
    for at, (table, files) in tables.items():
        if len(labels := label_tables.label_columns(table, files, Columns())) == 1:
            rows = zip(table.text(files).to_pylist(), table.text(labels[0]).to_pylist(), strict=True)
            found = ((index.matches(cell, at[:-1]), label) for cell, label in rows if cell and label)
            pairs = {(folders[matches[0]], label) for matches, label in found if len(matches) == 1}
            if len(pairs) > len(dict(pairs)):
                raise InputError(
                    f"{table} gives pictures of one folder different classes. Pass --label {labels[0]} to use the "
                    "table, or move it away to use the folders."
                )
    log.warning(
        "labels: the folders' names. To use a table's instead, name it: %s", some_of([t for t, _ in tables.values()], 3)
    )
    return items


def _around(table: Table, path: Path, columns: Columns) -> tuple[str, Index] | None:
    """A table's column of file names, and the pictures: at the paths written, or else anywhere in its folder."""
    if not (names := label_tables.columns_like_files(table, path, columns)):
        return None
    written = [
        path.parent / cell.replace("\\", "/") for name in names for cell in table.text(name).drop_null().to_pylist()
    ]
    found = {file.parts: file for file in written if os.path.isfile(file)}  # noqa: PTH113  # no cell can make it raise
    if len(found) < len(set(written)):
        inside = trees.flat(trees.only_pictures(trees.read(path.parent))[0])
        found |= {file.parts: file for file in inside.values()}
    index = Index(found)
    files = label_tables.column_of_files(table, index, columns)
    return (files, index) if files else None
