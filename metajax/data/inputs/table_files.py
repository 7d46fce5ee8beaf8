"""Tables in files: CSV, which may be compressed, Excel and Parquet."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import pyarrow as pa

from metajax.core.errors import MOST_SHOWN, InputError, first_line
from metajax.core.tabulate import some_of
from metajax.data.inputs.tables import Table, from_frame, require_distinct, tidy

LARGEST = 256 * 2**20  # bytes, once unpacked
MOST_CELLS = 2**27
DELIMITERS = ",;\t|"
TEXT, WORKBOOKS, OLD_WORKBOOKS = (".csv", ".tsv", ".tab"), (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
CELLS_AT_ONCE = 2**18  # as Python strings, which take ten times the memory of Arrow's

Numbered = Iterator[tuple[int, Sequence[Any]]]  # rows, each after its line


def is_table(path: Any) -> bool:
    """By its name. `path` may be a member of a zip file."""
    *_, inner, suffix = ["", "", *PurePath(path.name.lower()).suffixes]
    packed = inner in TEXT and suffix in (*UNPACKERS, ".zip")
    return (packed or suffix in (*TEXT, *WORKBOOKS, *OLD_WORKBOOKS, ".parquet")) and not path.is_dir()


def read(path: Any, sheet: str = "") -> Table:
    """Empty rows and columns, and title lines above the header, are skipped."""
    if isinstance(path, Path) and not path.exists():
        raise InputError(f"There is no file {path}.")
    suffix = PurePath(path.name).suffix.lower()
    if suffix in OLD_WORKBOOKS:
        raise InputError(f"{path} cannot be read. Save it as .xlsx, or as CSV UTF-8.")
    if sheet and suffix not in WORKBOOKS:
        raise InputError(f"Only a workbook has sheets, and {path} is not one.")
    try:
        with path.open("rb") as file:
            if suffix == ".parquet":
                return _parquet(file, str(path))
            if suffix in WORKBOOKS:
                return _workbook(file, str(path), sheet)
            with _unpacked(file, suffix, str(path)) as unpacked:
                return _csv(unpacked, str(path))
    except DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or is not the {suffix} file that it seems: {first_line(error)}"
        ) from error


def _require_small(name: str, size: int = 0, cells: int = 0) -> None:
    if size > LARGEST or cells > MOST_CELLS:
        limit = f"{LARGEST >> 20} MiB once unpacked, or {MOST_CELLS:,} cells"
        raise InputError(f"{name} is over the limit of {limit}. Split it, or pass arrays in Python.")


def _parquet(file: IO[bytes], name: str) -> Table:
    import pyarrow.parquet

    stored = pyarrow.parquet.ParquetFile(file)
    groups = [stored.metadata.row_group(i) for i in range(stored.num_row_groups)]
    _require_small(name, sum(g.total_byte_size for g in groups), sum(g.num_rows * g.num_columns for g in groups))
    return from_frame(stored.read(), name)


def _workbook(file: IO[bytes], name: str, sheet: str) -> Table:
    import openpyxl

    _require_small(name, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
    try:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for each in sheets:
            each.reset_dimensions()  # some programs record wrong ones
        used = {each.title: each for each in sheets if any(map(any, each.values))}
        shown = [title for title, each in used.items() if each.sheet_state == "visible"]
        # Beside a table, a sheet of one column is a note.
        shown = [title for title in shown if any(any(row[1:]) for row in used[title].values)] or shown
        if sheet not in used and (sheet or len(shown) > 1):
            raise InputError(f"{name} has the sheets {some_of(list(used))}. Name one with --sheet.")
        rows = used[sheet or shown[0]].values if sheet or shown else []
        return _from_rows(enumerate(rows, 1), name, "")
    except (KeyError, SyntaxError, TypeError) as error:  # a missing part, or bad XML
        raise OSError(error) from error


@contextmanager
def _unpacked(file: IO[bytes], suffix: str, name: str) -> Iterator[IO[bytes]]:
    if suffix == ".zip":
        archive = zipfile.ZipFile(file)
        members = [member for member in archive.namelist() if re.search(r"(^|/)[^./][^/]*\.(csv|tsv|tab)$", member)]
        if len(members) != 1:
            raise InputError(f"{name} must hold one CSV file, not {len(members)}.")
        file = archive.open(members[0])
    with UNPACKERS[suffix](file) if suffix in UNPACKERS else file as unpacked:
        unpacked.seek(LARGEST)  # which keeps nothing in memory
        _require_small(name, LARGEST + len(unpacked.read(1)))
        unpacked.seek(0)
        yield unpacked


def _csv(file: IO[bytes], name: str) -> Table:
    try:
        text = io.TextIOWrapper(file, encoding="utf-8-sig")
        start = list(itertools.islice(text, 50))
        if start and re.fullmatch(r"sep=.\n", start[0]):  # Excel's hint
            start[0] = "\n"
        delimiter = max(DELIMITERS, key=lambda delimiter: _regularity(start, delimiter))
        return _from_rows(_records(itertools.chain(start, text), delimiter, name), name, delimiter)
    except UnicodeDecodeError as error:
        raise InputError(f'{name} is not UTF-8 text ({error}). Save it as "CSV UTF-8".') from error


def _regularity(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many of the lines a delimiter splits alike, and into how many cells."""
    rows = csv.reader([line[:2_000] for line in lines], delimiter=delimiter)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _records(lines: Iterable[str], delimiter: str, name: str) -> Numbered:
    lines, again = itertools.tee(lines)
    reader, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for row in reader:
            if reader.line_num == done + 1:
                next(again)
            else:  # only a cell that is properly quoted may span lines, or a stray quote would swallow rows
                own = list(itertools.islice(again, reader.line_num - done))
                next(csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True))
            yield done + 1, row
            done = reader.line_num
    except csv.Error as error:
        raise InputError(f"{name}, line {done + 1}: {error}. Is a quote left open there?") from error


def _from_rows(rows: Numbered, name: str, delimiter: str) -> Table:
    """A workbook has no `delimiter`. Its cells have types, and its rows end at their last filled cell."""

    def is_filled(cell: Any) -> bool:
        return cell is not None and bool(str(cell).strip())

    rows = (row for row in rows if any(map(is_filled, row[1])))
    start = list(itertools.islice(rows, 50))
    if not start:
        raise InputError(f"{name} is empty.")
    filled = [sum(map(is_filled, cells)) for _, cells in start]
    lone = max(filled) == 1
    # A title fills one cell, but so does the header of a numbered column beside another.
    at = next(i for i, n in enumerate(filled) if n > 1 or lone or (max(filled) == 2 and not is_filled(start[i][1][0])))
    first, header = start[at][0], [unicodedata.normalize("NFC", _as_text(cell) or "").strip() for cell in start[at][1]]
    width = max(i for i, cell in enumerate(header) if cell) + 1
    problems: list[str] = []

    def whole(rows: Numbered) -> Numbered:
        for line, cells in rows:
            if len(cells) == width:
                yield line, cells
            elif not any(map(is_filled, cells[width:])) and (len(cells) > width or not delimiter):
                yield line, [*cells, *[None] * width][:width]
            elif len(problems) <= MOST_SHOWN:
                problems.append(f"{name}, line {line} has {len(cells)} cells, but line {first} names {width} columns.")

    body, chunks, lines = whole(itertools.chain(start[at + 1 :], rows)), [], []
    while chunk := list(itertools.islice(body, max(1_000, CELLS_AT_ONCE // width))):
        lines.append(np.array([line for line, _ in chunk]))
        _require_small(name, cells=width * sum(map(len, lines)))
        chunks.append([_as_array(cells, delimiter) for cells in zip(*(cells for _, cells in chunk), strict=True)])
    if not chunks:
        raise InputError("\n".join(problems) or f"{name} needs a line of column names, and rows below it.")
    columns = [(title, _joined(parts)) for title, *parts in zip(header, *chunks, strict=False)]
    columns = [(title, cells) for title, cells in columns if title or cells.null_count < len(cells)]
    titles = [title for title, _ in columns]
    if "" in titles[1:]:
        raise InputError(f"{name}, line {first} has no name for column {titles.index('', 1) + 1}.")
    require_distinct(titles, f"{name}, line {first}")
    return Table(name, dict(columns), np.concatenate(lines), delimiter, problems=tuple(problems))


def _as_array(cells: Sequence[Any], delimiter: str) -> Any:
    if delimiter:
        return tidy(pa.array(cells, pa.string()))
    if {*map(type, cells)} <= {int, float, type(None)}:
        return pa.array([cell and float(cell) for cell in cells], pa.float64())
    return tidy(pa.array(map(_as_text, cells), pa.string()))


def _as_text(cell: Any) -> str | None:
    return None if cell is None else str(cell)


def _joined(parts: Sequence[Any]) -> Any:
    alike = len({part.type for part in parts}) == 1
    return pa.chunked_array(parts if alike else [part.cast(pa.string()) for part in parts])
