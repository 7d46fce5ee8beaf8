"""A table of file names and labels beside the pictures, as data sets and labelling tools export it."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from metajax.core.errors import InputError, Problems
from metajax.core.tabulate import counted, printable, some_of
from metajax.data.inputs import cells, trees
from metajax.data.inputs.columns import Columns
from metajax.data.inputs.tables import Table

LABEL_NAMES = ("label", "labels", "class", "category", "choice", "target")
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"test": "test", "testing": "test"}
UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before a file's name
Parts = tuple[str, ...]
log = logging.getLogger(__name__)


class Item(NamedTuple):
    split: str
    name: str  # of its class
    file: Any  # a `Path` or a `trees.Member`
    group: str = ""


class Index:
    """Pictures by their names, with or without the suffix."""

    def __init__(self, pictures: Mapping[Parts, Any]) -> None:
        self.by_name: dict[str, list[tuple[Parts, Any]]] = defaultdict(list)
        for at, file in pictures.items():
            at = tuple(unicodedata.normalize("NFC", part).casefold() for part in at)
            for name in {at[-1], PurePath(at[-1]).stem}:
                self.by_name[name].append((at[:-1], file))

    def matches(self, cell: str, home: Parts) -> list[Any]:
        """Those whose folders agree best with a path or an address, and then with the table's own folder."""
        for written in (cell, unquote(cell.partition("?")[0]), unquote(cell)):
            *folders, name = re.split(r"[/\\]", unicodedata.normalize("NFC", written).casefold())
            if found := self.by_name.get(name) or self.by_name.get(UPLOADED.sub("", name)):
                near = [part.casefold() for part in home]
                ranks = [(_shared(at[::-1], folders[::-1]), _shared(at, near)) for at, _ in found]
                return [file for (_, file), rank in zip(found, ranks, strict=True) if rank == max(ranks)]
        return []


def column_of_files(table: Table, index: Index, columns: Columns) -> str | None:
    """The column that names the most pictures. Without suffixes it takes nine rows in ten, or it could be chance."""
    hits = {}
    for name in _candidates(table, columns):
        sample = table.text(name).drop_null().to_pylist()[:: max(1, len(table) // 1_000)]
        found = {cell for cell in sample if index.matches(cell, ())}
        if found and (_has_suffix(min(found)) or len(found) > 0.9 * len(sample)):
            hits[name] = (_has_suffix(min(found)), len(found))
    return max(hits, key=hits.__getitem__, default=None)


def columns_like_files(table: Table, path: Path, columns: Columns) -> list[str]:
    """Those whose first cell ends as a picture's name does, or in a table of two, is a near picture's stem."""

    def is_stem(cell: str) -> bool:
        near = (file for depth in range(3) for file in path.parent.glob(f"{'*/' * depth}{cell}.*"))
        return bool(re.fullmatch(r"[\w-]{1,99}", cell)) and any(_has_suffix(file.name) for file in near)

    firsts = {name: table.text(name)[:100].drop_null()[:1].to_pylist() for name in _candidates(table, columns)}
    alone = len(table.cells) == 2
    return [name for name, first in firsts.items() if first and (_has_suffix(*first) or (alone and is_stem(*first)))]


def label_columns(table: Table, files: str, columns: Columns) -> list[str]:
    """The column of classes, or a column of 0 and 1 for each class. There are none if only the user can say."""
    if columns.label:
        table.column(columns.label)
        return [columns.label]
    free = [name for name in _candidates(table, columns) if name not in (files, columns.group)]
    free = [name for name in free if name.casefold() not in ("", "id", "index", "group", "split")]
    for usual in LABEL_NAMES:
        if found := [name for name in free if name.casefold() == usual]:
            return found[:1]
    flags = all(set(table.text(name).to_pylist()) <= {"0", "1", "0.0", "1.0"} for name in free)
    return free if flags or len(free) == 1 else []


def items(table: Table, files: str, index: Index, home: Parts, split: str, columns: Columns) -> list[Item]:
    """The pictures that the table labels. `home` is its folder, and `split` that of rows which do not say."""
    if not (labels := label_columns(table, files, columns)):
        raise InputError(
            f"{table} names pictures. Say with --label which has their classes: {some_of([*table.cells])}."
        )
    with Problems(*table.problems) as problems:
        flags = np.stack([cells.numbers(table, name, ".") for name in labels], 1) if len(labels) > 1 else None
        if flags is not None and (several := flags.sum(1) > 1).any():
            raise table.error(files, several, "is {cell}, which is in several classes", "Keep one for each picture")
        labelled = table.filled(files) & (table.filled(labels[0]) if flags is None else flags.any(1))
        table = table.only(labelled)
        names = table.names(labels[0]) if flags is None else np.array(labels)[flags[labelled].argmax(1)]
        group, parts = (_named(table, given, usual) for given, usual in ((columns.group, "group"), ("", "split")))
        groups = table.names(group) if group else np.full(len(table), "")
        splits = [SPLITS.get(part.casefold(), "") for part in table.names(parts)] if parts else [split] * len(table)
        if parts and "" in splits:
            problem = "is {cell}, not train, val or test"
            raise table.error(parts, np.array(splits) == "", problem, "Rename the column, if it is no split")
        written = table.text(files).to_pylist()
        found = [index.matches(cell, home) for cell in written]
        if (unclear := np.array([len(each) > 1 for each in found])).any():
            raise table.error(files, unclear, "is {cell}, which several pictures are called", "Write its folder too")
        chosen: dict[Any, Item] = {}
        for i, (file, *_) in ((i, each) for i, each in enumerate(found) if each):
            item = Item(splits[i], str(names[i]), file, str(groups[i]))
            if (first := chosen.setdefault(file, item)).name != item.name:
                problems.found.append(f"{table} labels {file.name} both {first.name!r} and {item.name!r}. Keep one.")
    log.info("labels: %s in %s, for the pictures in %s", some_of(labels), printable(table.file), printable(files))
    if absent := [cell for cell, each in zip(written, found, strict=True) if not each]:
        log.warning("left out: %s whose picture is not there (%s)", counted(len(absent), "row"), some_of(absent, 5))
    return list(chosen.values())


def _named(table: Table, given: str, usual: str) -> str:
    return given or next((name for name in table.cells if name.casefold() == usual), "")


def _candidates(table: Table, columns: Columns) -> list[str]:
    unwanted = (columns.label, *columns.ignore, *columns.categories)
    kinds = {name: column.type for name, column in table.cells.items() if name not in unwanted}
    return [name for name, kind in kinds.items() if pa.types.is_string(kind) or pa.types.is_primitive(kind)]


def _has_suffix(cell: str) -> bool:
    return any(PurePath(each).suffix.casefold() in trees.PICTURES for each in (cell, cell.partition("?")[0]))


def _shared(one: Any, other: Any) -> int:
    """How many of their first parts agree."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
