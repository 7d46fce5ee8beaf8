"""A user's texts: columns of a table, or .txt files with a folder for each class."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metajax.core.errors import InputError
from metajax.core.tabulate import counted, some_of
from metajax.data.inputs import trees
from metajax.data.inputs.label_tables import SPLITS
from metajax.data.inputs.tables import Table, tidy

LARGEST_FILE = 2**26  # bytes
log = logging.getLogger(__name__)


def in_reading_order(table: Table, names: Sequence[str]) -> list[str]:
    """The shortest column first, such as a title before its body, so that a cut loses only the end of the longest."""
    lengths = {name: pc.sum(pc.utf8_length(_column(table, name))).as_py() or 0 for name in names}
    if names and not any(lengths.values()):
        raise InputError(f"{table} has no text in {some_of(list(names))}, so there is nothing to learn from.")
    return sorted(names, key=lambda name: (lengths[name], name))


def of_rows(table: Table, names: Sequence[str]) -> list[str]:
    """Each row's cells in those columns, one to a line."""
    columns = [_column(table, name).to_pylist() for name in names]
    texts = ["\n".join(filter(None, row)).replace("\r\n", "\n") for row in zip(*columns, strict=True)]
    if blank := texts.count(""):
        log.warning("missing: the text of %s", counted(blank, "row"))
    return texts


def as_table(texts: Sequence[str], **others: Sequence[str]) -> Table:
    """With the column "text", tidied as the cells of a file are."""
    try:
        cells = {name: tidy(pa.array(list(column), pa.string())) for name, column in {"text": texts, **others}.items()}
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"Each text must be a string: {error}") from error
    return Table("", cells, np.arange(len(texts)))


def spoken(name: str) -> str:
    """A class's name as words: `lost_card` and `lostCard` have two."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_+", " ", name).strip()


def is_text_file(file: Any) -> bool:
    return PurePath(file.name).suffix.casefold() == ".txt" and not file.is_dir()


def read(file: Any) -> str:
    with file.open("rb") as content:
        if len(start := content.read(LARGEST_FILE + 1)) > LARGEST_FILE:
            raise InputError(f"{file} is over the limit of {LARGEST_FILE >> 20} MiB for one text.")
    try:
        return start.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def files_in(path: Path) -> list[Any]:
    """The .txt files at any depth of a folder or a zip file."""
    files = trees.flat(trees.read(path)).values()
    trees.say_skipped([file for file in files if not is_text_file(file)], "no .txt at the end of its name")
    return list(filter(is_text_file, files))


def folder_as_table(path: Path) -> Table | None:
    """The columns "text" and "label". None unless it is a folder or a zip file of texts, with no picture."""
    if not (path.is_dir() or (path.suffix.lower() == ".zip" and path.is_file())):
        return None
    files = trees.flat(trees.read(path))
    texts = {at: file for at, file in files.items() if len(at) > 1 and is_text_file(file)}
    if not texts or any(map(trees.is_picture, files.values())):
        return None
    while len({at[0] for at in texts}) == 1 and max(map(len, texts)) > 2:  # a zip file wraps all in one folder
        texts = {at[1:]: file for at, file in texts.items() if len(at) > 2}
    if splits := sorted({at[0] for at in texts if len(at) > 2 and at[0].casefold() in SPLITS}):
        raise InputError(f"{path} is split into {' and '.join(splits)}. Name the one that holds the classes to use.")
    trees.say_skipped(sorted(set(files.values()) - set(texts.values()), key=str), "no text of a class")
    labels = [unicodedata.normalize("NFC", at[0]) for at in texts]
    table = as_table([read(file) for file in texts.values()], label=labels)
    return Table(str(path), table.cells, table.lines, sources=np.array([str(file) for file in texts.values()]))


def _column(table: Table, name: str) -> Any:
    if pa.types.is_nested(kind := table.column(name).type):
        raise InputError(f"{table}, column {name!r} holds {kind}, not text.")
    return table.text(name)
