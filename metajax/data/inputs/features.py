"""Which columns of a table are features, of what kind, and their values."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metajax.core.errors import InputError, Problems
from metajax.core.tabulate import counted, some_of
from metajax.data.inputs import cells
from metajax.data.inputs.columns import FEW, ROW_NUMBERS, Columns
from metajax.data.inputs.preparation import Feature
from metajax.data.inputs.tables import Table, factorised

MOST_LEVELS = 100  # of one column of categories; the rarer ones are not told apart
IDENTIFIER = re.compile(r"(^|[\W_])(id|Id|ID)$|[a-z](Id|ID)$|^rownames$")
QUANTITY = r"^[<>~≈≤≥(]?\s*[-+−]?[\d.,]*\d\s*[^\d]{0,10}$"  # "<5" or "12 kg"
CODE = r"^[A-Za-z].*\d\d\d$"  # "PC 17599"
log = logging.getLogger(__name__)


class Found(NamedTuple):
    features: tuple[Feature, ...]  # in order of name, so that the file's order does not matter
    values: np.ndarray
    left_out: dict[str, str]  # why, by column


def find(table: Table, columns: Columns, classes: int, as_they_are: bool = False) -> Found:
    """The features among `columns.features`. With no more rows than `classes`, a category need not repeat."""
    kinds: dict[str, Feature | str] = {}
    with Problems() as problems:
        for name in sorted(columns.features):
            with problems.noting():
                kinds[name] = _kind(table, name, columns, classes)
        read = [kind for kind in kinds.values() if isinstance(kind, Feature)]
        x = values(table, read)
        for feature, column in zip(() if as_they_are else read, x.T, strict=False):
            with problems.noting():
                kinds[feature.name] = _judged(table, feature, column, feature.name in columns.numbers)
    left_out = {name: kinds[name] for name in columns.features if isinstance(kinds[name], str)}
    features = tuple(kind for kind in kinds.values() if isinstance(kind, Feature))
    if not (features or columns.text):
        reasons = "".join(f" {name!r} {why}." for name, why in left_out.items())
        raise InputError(f"{table} has no column of features beside {columns.label!r}.{reasons}")
    return Found(features, x[:, [feature.name not in left_out for feature in read]], left_out)  # type: ignore[arg-type]


def values(table: Table, features: Sequence[Feature]) -> np.ndarray:
    """`float64[rows, features]`: NaN where a value is missing, and for a category its index among the levels."""
    mark = cells.decimal_mark(table, [feature.name for feature in features if feature.kind == "number"])
    x = np.empty((len(table), len(features)))
    with Problems() as problems:
        for i, feature in enumerate(features):
            with problems.noting():
                _require_flat(table, feature.name)
                if feature.kind == "category":
                    x[:, i] = cells.categories(table, feature.name, feature.levels)
                elif feature.kind == "date":
                    x[:, i] = cells.dates(table, feature.name, feature.pattern)
                else:
                    x[:, i] = cells.numbers(table, feature.name, mark)
    return x


def with_new_levels(table: Table, feature: Feature) -> Feature:
    """The earlier levels keep their places."""
    if feature.kind != "category" or feature.name not in table.cells:
        return feature
    levels = dict.fromkeys([*feature.levels, *_levels(table, feature.name)])
    return Feature(feature.name, "category", tuple(levels)[:MOST_LEVELS])


def say_found(found: Found) -> None:
    plurals = {"number": "numbers", "boolean": "booleans", "date": "dates", "category": "categories"}
    for kind, plural in plurals.items():
        if names := [feature.name for feature in found.features if feature.kind == kind]:
            log.info("%s: %s", plural, some_of(names))
    for why in dict.fromkeys(found.left_out.values()):
        names = [repr(name) for name, reason in found.left_out.items() if reason == why]
        log.warning("left out: %s, %s %s", some_of(names), "which" if len(names) == 1 else "each of which", why)
    say_gaps(found.features, found.values)


def say_gaps(features: Sequence[Feature], x: np.ndarray) -> None:
    """Count the missing cells aloud, and those whose category the model does not know."""
    is_category = np.array([feature.kind == "category" for feature in features])
    for what, counts in {"missing": np.isnan(x).sum(0), "unknown category": (x == -1).sum(0) * is_category}.items():
        if counts.any():
            places = [f"{feature.name} {count:,}" for feature, count in zip(features, counts, strict=True) if count]
            log.warning("%s: %s (%s)", what, counted(counts.sum(), "cell"), some_of(places))


def _kind(table: Table, name: str, columns: Columns, classes: int) -> Feature | str:
    """The feature, or why the column is none."""
    if name in columns.numbers:
        return Feature(name)
    if name.casefold() in ROW_NUMBERS and name not in columns.categories:
        return "names the rows"
    _require_flat(table, name)
    if name in columns.categories or name in table.categorical:
        return Feature(name, "category", _levels(table, name)[:MOST_LEVELS])
    column = cells.as_numbers(table.column(name))
    if (numeric := cells.are_numbers(column)).all():
        is_boolean = pa.types.is_string(column.type) and table.column(name).drop_null()[:1].to_pylist()
        return Feature(name, "boolean" if is_boolean and is_boolean[0] in cells.TRUTH else "number")
    distinct = [cell for cell in factorised(table.text(name))[0] if cells.level(cell)]
    if patterns := cells.date_patterns(distinct):
        if len(patterns) > 1:
            problem = "is {cell}, and no date there shows whether the day or the month is first"
            raise table.error(name, ~numeric, problem, "Write dates as 2024-12-31, or name the column in --ignore")
        return Feature(name, "date", pattern=patterns[0])
    filled, levels = len(column) - column.null_count, _levels(table, name)
    if len(levels) > min(FEW, filled / 3):  # or else a few values repeat, such as 1, 2 and "3+"
        _require_words(table, name, numeric, distinct)
    if len(levels) > max(0.9 * len(table), classes) or len(levels) > max(filled / 2, MOST_LEVELS, classes):
        return "is text that hardly repeats (name it in --text or --categories to use it)"
    return Feature(name, "category", levels[:MOST_LEVELS])


def _require_words(table: Table, name: str, numeric: np.ndarray, distinct: list[str]) -> None:
    """Numbers or dates with a few slips must not pass for categories."""
    text, remedy = cells.as_numbers(table.column(name)), "or name the column in --categories or --ignore"
    quantities = numeric | np.asarray(pc.fill_null(pc.match_substring_regex(text, QUANTITY), True))
    codes, filled = pc.sum(pc.match_substring_regex(text, CODE)).as_py(), len(text) - text.null_count
    if 2 * (quantities.sum() - text.null_count) >= filled > 10 * codes:  # tickets, say, are numbers and codes
        raise table.error(name, ~numeric, "is {cell}, not a number", f"Correct it, {remedy}")
    sample = distinct[:: max(1, len(distinct) // 20)]
    if 2 * sum(bool(cells.date_patterns([cell])) for cell in sample) > len(sample):
        raise InputError(f"{table}, column {name!r} has dates in more than one form. Write 2024-12-31, {remedy}.")


def _judged(table: Table, feature: Feature, column: np.ndarray, declared: bool) -> Feature | str:
    """The feature, or why its values make it none."""
    filled = column[~np.isnan(column)]
    if not len(filled):
        return "is empty"
    if len(filled) == len(column) and np.ptp(filled) == 0:
        return "never varies"
    if feature.kind != "number" or declared or len(filled) < max(3, len(column)) or (filled % 1).any():
        return feature
    steps, gaps = np.diff(filled), np.diff(np.sort(filled))
    if gaps.all() and (IDENTIFIER.search(feature.name) or ((gaps == 1).all() and len(filled) >= 6)):
        return "numbers the rows (name it in --numbers to use it)"
    if (steps == 1).all() or (len(filled) >= 8 and ((steps > 0).all() or (steps < 0).all())):
        raise InputError(
            f"{table}, column {feature.name!r} has whole numbers in order, so it may only number the rows. Name it in "
            "--ignore, or in --numbers if it is a measurement."
        )
    return feature


def _levels(table: Table, name: str) -> tuple[str, ...]:
    """The commonest first."""
    distinct, codes = factorised(table.text(name))
    counts = Counter[str]()
    for cell, count in zip(distinct, np.bincount(codes).tolist(), strict=True):
        counts[cells.level(cell)] += count
    return tuple(sorted(filter(None, counts), key=lambda level: (-counts[level], level)))


def _require_flat(table: Table, name: str) -> None:
    kind = table.column(name).type
    if not (pa.types.is_string(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        raise InputError(f"{table}, column {name!r} holds {kind}. Give each value a column, or name it in --ignore.")
