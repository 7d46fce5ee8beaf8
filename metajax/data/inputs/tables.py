"""A user's own table: a CSV file with a row for each example, and columns that are known by name."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metajax.core.errors import InputError
from metajax.data.classes import Classes, by_class, naming_contradictions

SUFFIXES = (".csv", ".tsv", ".tab")
LARGEST = 256 * 2**20  # bytes
DELIMITERS = ",;\t|"
LABEL_NAMES = ("label", "class", "target", "y")
ROW_NUMBERS = ("", "id", "index", "unnamed: 0")  # they follow the file's order, which would give the labels away
# By decimal mark. The other mark, a space or an apostrophe may group the thousands.
NUMBERS = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{other} '\xa0\u202f]\d\d\d)+)([{mark}]\d*)?([eE][-+]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
SHORT_NAME = 2  # up to this length, case may be what tells names apart: letters, genotypes


class Columns(NamedTuple):
    """Each column's role. What is left empty is found by its usual name."""

    label: str = ""  # "label", "class", "target" or "y", or else the only column of text
    task: str = ""  # "task". With one, the label is a real number, and the problem a regression
    group: str = ""  # "group": a patient, say, who is never in both the support set and the queries
    ignore: Sequence[str] = ()
    features: Sequence[str] = ()  # all the others

    @staticmethod
    def listed(text: str) -> list[str]:
        return [name.strip() for name in text.split(",") if name.strip()]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    cells: dict[str, tuple[str, ...]]  # by column
    lines: tuple[int, ...]  # where each row is in the file
    delimiter: str

    def roles(self, given: Columns) -> Columns:
        """`given`, completed. The features are in order of name, so the file's order does not matter."""
        for name in filter(None, (given.label, given.task, given.group, *given.ignore, *given.features)):
            self._column(name)
        free = [name for name in self.cells if name not in (*given[:3], *given.ignore, *given.features)]

        def usual(*names: str) -> str:
            found = [name for name in free if name.casefold() in names]
            if len(found) > 1:
                raise InputError(f"{self.path} has the columns {' and '.join(found)}. Say which is the label.")
            return free.pop(free.index(found[0])) if found else ""

        task, group = given.task or usual("task"), given.group or usual("group")
        label = given.label or usual(*LABEL_NAMES)
        free = [name for name in free if name.casefold() not in ROW_NUMBERS]
        if not label:
            text = [name for name in free if not any(map(_is_number, self.cells[name]))]
            if len(text) != 1 or task:
                raise InputError(
                    f"{self.path} has no column named label. Say which of these it is: {', '.join(self.cells)}."
                )
            label = free.pop(free.index(text[0]))
        if not (features := list(given.features) or sorted(free)):
            raise InputError(f"{self.path} has no column of features beside {label!r}.")
        return Columns(label, task, group, list(given.ignore), features)

    def classes(self, columns: Columns) -> Classes:
        """The rows by label. With a task column they are by task, and the target is their last feature."""
        x = self.numbers([*columns.features, columns.label] if columns.task else columns.features)
        names = self.text(columns.task or columns.label)
        if not columns.task and _measured(names):
            raise InputError(
                f"{self.path}: {columns.label!r} looks like a measurement, not a class. For a regression, add a "
                "column named task, and train on the file."
            )
        groups = self.text(columns.group) if columns.group else None
        order = np.lexsort([*([] if groups is None else [groups]), *x.T])  # the order of the rows must not matter
        classes = by_class(x[order], names[order], None if groups is None else groups[order])
        return classes if columns.task else naming_contradictions(classes)

    def text(self, name: str) -> np.ndarray:
        """A column as written: `NA`, `007` and `7` are three names."""
        cells, spellings = self._filled(name), dict[str, str]()
        for cell in dict.fromkeys(cells):
            loose = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
            if len(loose) > SHORT_NAME and (first := spellings.setdefault(loose, cell)) != cell:
                problem = f"is {cell!r}, and an earlier row has {first!r}. Spell them alike, or clearly apart"
                raise self._error(name, cells.index(cell), problem)
        return np.array(cells)

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """`float64[rows, len(names)]`."""
        return np.stack([self._numbers(name) for name in names], 1)

    def _numbers(self, name: str) -> np.ndarray:
        cells, mark = self._filled(name), self._decimal_mark
        for row, cell in enumerate(cells):
            if mark and NUMBERS[mark].fullmatch(cell):
                continue
            if not _is_number(cell):
                raise self._error(name, row, f"is {cell!r}, not a number. Correct it, or ignore the column")
            if mark or "," in cell or ("." in cell and self.delimiter == ";"):
                problem = f"is {cell!r}, whose mark may be for decimals or for thousands"
                raise self._error(name, row, f"{problem}. Save the file with commas between cells, and 1234.5")
        plain = str.maketrans({**dict.fromkeys(",. '\xa0\u202f"), mark or ".": ".", "−": "-"})
        values = np.array("\n".join(cells).translate(plain).split("\n"), float)
        if not np.isfinite(values).all():
            raise self._error(name, int(np.isfinite(values).argmin()), "is too large")
        return values

    @cached_property
    def _decimal_mark(self) -> str | None:
        """That of the first number that can be read in only one way."""
        for cell in itertools.chain(*self.cells.values()):
            if "," in cell or "." in cell:
                marks = [mark for mark, number in NUMBERS.items() if number.fullmatch(cell)]
                if len(marks) == 1:
                    return marks[0]
        return None

    def _filled(self, name: str) -> tuple[str, ...]:
        cells = self._column(name)
        if "" in cells:
            raise self._error(name, cells.index(""), "is blank. Fill it in, or remove the row")
        return cells

    def _column(self, name: str) -> tuple[str, ...]:
        if name not in self.cells:
            raise InputError(f"{self.path} has no column {name!r}. It has: {', '.join(self.cells)}.")
        return self.cells[name]

    def _error(self, name: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}, column {name!r} {problem}.")


def read(path: Path) -> Table:
    """UTF-8 with a header. Empty rows and columns, and title lines above the header, are skipped."""
    rows, delimiter = _rows(path)
    filled = {line: sum(map(bool, cells)) for line, cells in rows.items()}
    usual = Counter(filled.values()).most_common(1)[0][0]
    # A title fills one cell, but so does the header of a numbered column beside another.
    first = next(line for line in rows if filled[line] > 1 or usual == 1 or (usual == 2 and not rows[line][0]))
    header, body = rows[first], {line: cells for line, cells in rows.items() if line > first}
    numbers = sum(_is_number(name) for name in header)
    if numbers >= max(1, len(header) - 1) and not {*LABEL_NAMES} & {*map(str.casefold, header)}:
        raise InputError(f"Line {first} of {path} holds numbers. Put column names above it, one of them label.")
    if not body:
        raise InputError(f"{path} needs a line of column names, and rows below it.")
    named = max(i for i, name in enumerate(header) if name) + 1
    for line, cells in body.items():
        if len(cells) < named or any(cells[named:]):
            raise InputError(f"{path}, line {line} has {len(cells)} cells, but line {first} names {named} columns.")
    columns = [(name, cells) for name, *cells in zip(header, *body.values(), strict=False) if name or any(cells)]
    names = [name for name, _ in columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Line {first} must name each column once.")
    if "" in names[1:]:
        raise InputError(f"{path}, line {first} has no name for column {names.index('', 1) + 1}.")
    return Table(path, {name: tuple(cells) for name, cells in columns}, tuple(body), delimiter)


def _rows(path: Path) -> tuple[dict[int, list[str]], str]:
    """The rows that are not empty, by line, and the delimiter."""
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > LARGEST:
        raise InputError(f"{path} is over the limit of {LARGEST >> 20} MiB. Use metajax.data.from_arrays.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text ({error}). Save it as "CSV UTF-8".') from error
    text = re.sub(r"\Asep=.$", "", text, flags=re.MULTILINE)  # Excel's hint
    delimiter = max(DELIMITERS, key=lambda delimiter: _regularity(text, delimiter))
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), {}
    try:
        for line, row in ((reader.line_num, row) for row in reader):
            if "\n" in "".join(row) and any(delimiter in cell and "\n" in cell for cell in row):
                raise csv.Error("a cell spans several rows")
            if any(cells := [cell.strip() for cell in row]):
                rows[line] = cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quote left open above it?") from error
    if not rows:
        raise InputError(f"{path} is empty.")
    return rows, delimiter


def _is_number(cell: str) -> bool:
    return any(number.fullmatch(cell) for number in NUMBERS.values())


def _measured(labels: np.ndarray) -> bool:
    """Numbers, some with decimals, of which few repeat."""
    distinct = set(labels.tolist())
    decimals = any({",", "."} & set(label) for label in distinct)
    return decimals and len(distinct) > max(10, len(labels) / 2) and all(map(_is_number, distinct))


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first lines a delimiter splits alike, and into how many cells."""
    rows = csv.reader(text[:65_536].splitlines()[:50], delimiter=delimiter)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
