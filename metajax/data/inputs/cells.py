"""What the text of a cell means: a number, a date, a category, or that the value is missing."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metajax.data.inputs.tables import Table, factorised, loosely

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "?", ".", "-", "–", "—")
MISSING_NUMBER = (*MISSING, "None", "none", "na", "NAN", "Null", "missing")  # as categories these may mean something
TRUTH = {"true": "1", "True": "1", "TRUE": "1", "false": "0", "False": "0", "FALSE": "0"}
SPACE, SIGN, MONEY = "[ \xa0\u202f]?", "[-+−]?", "[$€£¥]"
# By decimal mark. The other mark, a space or an apostrophe may group the thousands.
NUMBERS = {
    mark: rf"^{SIGN}({MONEY}{SPACE}{SIGN})?((\d+|[1-9]\d?\d?([{other} '’\xa0{chr(0x202F)}]\d\d\d)+)([{mark}]\d*)?"
    rf"|[{mark}]\d+)([eE][-+]?\d+)?({SPACE}({MONEY}|%))?$"
    for mark, other in (".,", ",.")
}
ISO = "ISO 8601"
DAYS: tuple[str, ...] = ("%Y/%m/%d", "%Y-%m", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
DAYS += tuple(f"%{a}{mark}%{b}{mark}%{year}" for mark in "/-" for a, b in ("dm", "md", "db") for year in "Yy")
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
DATE_LIKE = re.compile(r"\d{4}-\d\d?$|\d{1,4}[-/. ]\w+[-/. ]\d|[^\W\d]+ \d\d?, ")  # spares trying each pattern
DATE_PATTERNS = (ISO, *(day + time for day in DAYS for time in TIMES))


def as_numbers(column: Any) -> Any:
    """The column with null for a missing value, and 1 and 0 for true and false. Text is not yet parsed."""
    if not pa.types.is_string(column.type):
        return column
    column = pc.if_else(pc.is_in(column, pa.array(MISSING_NUMBER)), None, column)
    return pc.coalesce(pa.array(TRUTH.values()).take(pc.index_in(column, pa.array(TRUTH))), column)


def are_numbers(column: Any) -> np.ndarray:
    """For each cell of `as_numbers(column)`, whether it is missing or a number with either decimal mark."""
    if _plain(column) is not None:
        return np.ones(len(column), bool)
    return _matches(column, NUMBERS["."]) | _matches(column, NUMBERS[","])


def decimal_mark(table: Table, names: Sequence[str]) -> str | None:
    """That of the first number in those columns that can be read in only one way."""
    columns = [table.cells[name] for name in names if name in table.cells]
    columns = [column for column in columns if pa.types.is_string(column.type)]
    if table.delimiter != ";" and not any(pc.any(pc.match_substring(column, ",")).as_py() for column in columns):
        return "."
    for column in columns:
        point, comma = (_matches(column, pattern) for pattern in NUMBERS.values())
        if (point != comma).any():
            return "." if point[(point != comma).argmax()] else ","
    return None


def numbers(table: Table, name: str, mark: str | None) -> np.ndarray:
    """`float64[rows]`, with NaN for a missing value."""
    column = as_numbers(table.column(name))
    values = _plain(column) if mark == "." or not pa.types.is_string(column.type) else None
    if values is None:
        if not (are := are_numbers(column)).all():
            raise table.error(name, ~are, "is {cell}, not a number", "Correct it, or leave it blank")
        unclear = ~_matches(column, NUMBERS[mark] if mark else "^[^,]*$" if table.delimiter != ";" else "^[^,.]*$")
        if unclear.any():
            problem = "is {cell}, whose mark may be for decimals or for thousands"
            raise table.error(name, unclear, problem, "Save the file with commas between cells, and 1234.5")
        bare = pc.replace_substring_regex(pc.replace_substring(column, "−", "-"), rf"[^-\deE{mark or '.'}]", "")
        values = np.asarray(pc.replace_substring(bare, ",", ".").cast(pa.float64()))
        values = np.where(np.asarray(pc.fill_null(pc.ends_with(column, "%"), False)), values / 100, values)
    if (huge := np.abs(values) > 1e150).any():  # whose square would overflow
        raise table.error(name, huge, "is too large", "Correct it, or leave it blank")
    return values


def date_patterns(distinct: Sequence[str]) -> list[str]:
    """The patterns that read all those cells. There are several only if they disagree about the dates."""
    readings: dict[tuple[float, ...], str] = {}
    for pattern in DATE_PATTERNS if DATE_LIKE.match(distinct[0]) else ():
        with suppress(ValueError):
            readings.setdefault(tuple(_day(cell, pattern) for cell in distinct), pattern)
    return list(readings.values())


def dates(table: Table, name: str, pattern: str) -> np.ndarray:
    """Days since 1970, with NaN for a missing date. ISO 8601 is always understood."""

    def day(cell: str) -> float:
        for each in (ISO, pattern):
            with suppress(ValueError):
                return _day(cell, each)
        return np.nan if cell in ("", *MISSING) else np.inf

    days = _mapped(table, name, day)
    if np.isinf(days).any():
        raise table.error(name, np.isinf(days), "is {cell}, not a date as when fitting", "Write dates as 2024-12-31")
    return days


def level(cell: str) -> str:
    """The same for each spelling of a category, and "" for a missing one."""
    return "" if cell in MISSING else loosely(re.sub(r"^(-?\d+)\.0+$", r"\1", cell))


def categories(table: Table, name: str, levels: Sequence[str]) -> np.ndarray:
    """Each cell's index in `levels`, with NaN for a missing category and -1 for another."""
    index = {"": np.nan} | {each: i for i, each in enumerate(levels)}
    return _mapped(table, name, lambda cell: index.get(level(cell), -1))


def _mapped(table: Table, name: str, value: Callable[[str], float]) -> np.ndarray:
    distinct, codes = factorised(table.text(name))
    return np.array([value(cell) for cell in distinct], float)[codes]


def _day(cell: str, pattern: str) -> float:
    if pattern == ISO and not re.match(r"\d{4}-\d\d-\d\d", cell):  # 20240131 is a number
        raise ValueError(cell)
    moment = datetime.fromisoformat(cell) if pattern == ISO else datetime.strptime(cell, pattern)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def _plain(column: Any) -> np.ndarray | None:
    """The values, if all are written as a program writes them."""
    try:
        return np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        return None


def _matches(column: Any, pattern: str) -> np.ndarray:
    """A missing cell matches."""
    return np.asarray(pc.fill_null(pc.match_substring_regex(column, pattern), True))
