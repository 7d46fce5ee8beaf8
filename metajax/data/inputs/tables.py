"""A table with a row for each example, whatever file or frame it came from. Its columns are known by name."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metajax.core.errors import InputError, first_line
from metajax.core.tabulate import some_of

SHORT_NAME = 2  # up to this length, case may be what tells names apart: letters, genotypes


@dataclass(frozen=True, eq=False)
class Table:
    file: str  # empty for a frame in memory
    cells: dict[str, Any]  # Arrow arrays of text, or of numbers where the format stores them. A blank is null
    lines: np.ndarray  # where each row is in the file
    delimiter: str = ""  # of a CSV file
    categorical: frozenset[str] = frozenset()  # columns that the format itself declares to be categories
    problems: tuple[str, ...] = ()  # of lines that could not be rows, to be reported with any others
    sources: np.ndarray | None = None  # by line: the file that each row was, if it was made from a folder

    def __len__(self) -> int:
        return len(self.lines)

    def __str__(self) -> str:
        return self.file or "The table"

    def column(self, name: str) -> Any:
        if name not in self.cells:
            raise InputError(f"{self} has no column {name!r}. It has: {some_of(list(self.cells), 30)}.")
        return self.cells[name]

    def text(self, name: str) -> Any:
        return pc.cast(self.column(name), pa.string())

    def filled(self, name: str) -> np.ndarray:
        return np.asarray(pc.is_valid(self.column(name)))

    def only(self, rows: np.ndarray) -> "Table":
        """The rows where that mask is true."""
        if rows.all():
            return self
        return replace(self, cells={name: c.filter(rows) for name, c in self.cells.items()}, lines=self.lines[rows])

    def names(self, name: str) -> np.ndarray:
        """A column of classes, tasks or groups, as written: `NA`, `007` and `7` are three names."""
        if not (filled := self.filled(name)).all():
            raise self.error(name, ~filled, "is blank", "Fill it in, or remove the row")
        distinct, codes = factorised(self.text(name))
        spellings: dict[str, str] = {}
        for code, cell in enumerate(distinct):
            if (first := spellings.setdefault(loosely(cell), cell)) != cell:
                problem = f"is {cell!r}, and an earlier row has {first!r}"
                raise self.error(name, codes == code, problem, "Spell them alike, or clearly apart")
        return np.array(distinct, str)[codes]

    def row_names(self) -> list[str]:
        if self.sources is not None:
            return self.sources[self.lines].tolist()
        return [f"{self.file}:{line}" if self.file else f"row {line}" for line in self.lines.tolist()]

    def error(self, name: str, rows: np.ndarray, problem: str, remedy: str) -> InputError:
        """About the cells where the mask `rows` is true. "{cell}" in the `problem` stands for the first."""
        first, count = int(rows.argmax()), int(rows.sum())
        place = f"{'line' if self.delimiter else 'row'} {self.lines[first]}"
        problem = problem.replace("{cell}", repr(self.cells[name][first].as_py()))
        more = f" ({count:,} cells are so)" * (count > 1)
        return InputError(f"{self}, {place}, column {name!r} {problem}{more}. {remedy}.")


def factorised(text: Any) -> tuple[list[str], np.ndarray]:
    """The distinct cells in order of appearance, with "" for a blank, and each cell's index among them."""
    text = pc.fill_null(text, "")
    distinct = pc.unique(text)
    return distinct.to_pylist(), np.asarray(pc.index_in(text, distinct))


def loosely(cell: str) -> str:
    """The same for `cat`, `Cat` and `cat.`."""
    loose = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
    return loose if len(loose) > SHORT_NAME else cell


def tidy(text: Any) -> Any:
    """Without spaces around a cell, with accents in one form, and with null for a blank."""
    text = pc.utf8_trim_whitespace(text)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array([cell and unicodedata.normalize("NFC", cell) for cell in text.to_pylist()], pa.string())
    return pc.if_else(pc.equal(text, ""), None, text)


def is_frame(value: object) -> bool:
    """Whether it exports itself as an Arrow table, as the DataFrames of pandas and Polars do."""
    return isinstance(value, Table) or (hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"))


def from_frame(frame: Any, file: str = "") -> Table:
    """A pandas index names rows, so it is no column."""
    if isinstance(frame, Table):
        return frame
    try:
        table = pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"The frame needs one name and one type for each column: {first_line(error)}") from error
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    columns = [
        (name, cells) for name, cells in zip(table.column_names, table.columns, strict=True) if name not in index
    ]
    names = [unicodedata.normalize("NFC", name.strip()) for name, _ in columns]
    require_distinct(names, file or "The frame")
    if not len(table):
        raise InputError(f"{file or 'The frame'} has no rows.")
    cells = {name: _plain(column, name) for name, (_, column) in zip(names, columns, strict=True)}
    declared = (name for name, (_, column) in zip(names, columns, strict=True) if pa.types.is_dictionary(column.type))
    return Table(file, cells, np.arange(len(table)) + bool(file), categorical=frozenset(declared))


def require_distinct(names: list[str], where: object) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{where} has two columns named {repeated[0]!r}. The header must name each column once.")


def _plain(column: Any, name: str) -> Any:
    """Numbers stay numbers, and all else becomes the text that a CSV file would have."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _plain(column.cast(kind.value_type), name)
    if pa.types.is_integer(kind):
        return column
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_duration(kind):
        return pc.divide(column.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if pa.types.is_boolean(kind):
        return pc.if_else(column, "True", "False")
    try:
        return tidy(column.cast(pa.string()))
    except pa.ArrowException:
        return column  # lists, say, which are refused only if they are to be read
