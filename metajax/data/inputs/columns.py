"""The role of each column of a table. What only the user can know is asked in an error."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from metajax.core.errors import InputError, Problems
from metajax.core.tabulate import some_of
from metajax.data.inputs import cells
from metajax.data.inputs.tables import Table

LABEL_NAMES = ("label", "class", "target", "y")
ROW_NUMBERS = ("", "id", "index", "unnamed: 0")  # they follow the file's order, which would give the labels away
FEW = 10  # distinct values, which could be classes


class Columns(NamedTuple):
    """Each column's role. What is left empty is found by its usual name."""

    label: str = ""  # "label", "class", "target" or "y", or else the only column that could hold classes
    task: str = ""  # "task". With one, the label is a real number, and the problem a regression
    group: str = ""  # "group": a patient, say, who is never in both the support set and the queries
    ignore: Sequence[str] = ()
    features: Sequence[str] = ()  # all the others
    categories: Sequence[str] = ()  # features that are categories, whatever they look like
    numbers: Sequence[str] = ()  # features that are measurements, even if they look like row numbers
    sheet: str = ""  # of a workbook that has several
    text: Sequence[str] = ()  # "text": columns of sentences or documents, which a backbone reads

    @staticmethod
    def parsed(label: str = "", task: str = "", group: str = "", sheet: str = "", **lists: str) -> "Columns":
        """From options, in which commas separate the names of a list."""
        listed = {role: [name.strip() for name in text.split(",") if name.strip()] for role, text in lists.items()}
        return Columns(label, task, group, sheet=sheet, **listed)


def roles(table: Table, given: Columns, labelled: bool = True) -> Columns:
    """`given`, completed. The features are all that might be read, in the table's order."""
    declared = [*given.features, *given.categories, *given.numbers, *given.text]
    with Problems() as problems:
        for name in filter(None, (given.label, given.task, given.group, *given.ignore, *declared)):
            with problems.noting():
                table.column(name)
    free = [name for name in table.cells if name not in (*given[:3], *given.ignore, *declared)]

    def usual(role: str, *names: str) -> str:
        found = [name for name in free if name.casefold() in names]
        if len(found) > 1:
            raise InputError(f"{table} has the columns {' and '.join(found)}. Say which is the {role}, with --{role}.")
        return free.pop(free.index(found[0])) if found else ""

    label, task, group = given[:3]
    usual_text = [name for name in free if name.casefold() == "text" and _has_words(table, name)]
    text = list(given.text or (() if given.features else usual_text))
    free = [name for name in free if name not in text]
    if labelled:
        group, label = group or usual("group", "group"), label or usual("label", *LABEL_NAMES)
        if not (task or (label and _is_text(table, label))):  # text cannot be a regression's target
            task = usual("task", "task")
        if not given.label:
            label = _checked(table, label, free) if label and not task else label or _only_classes(table, free, task)
    taken = {*filter(None, (label, task, group)), *given.ignore, *text}
    features = given.features or [name for name in table.cells if name not in taken]
    return given._replace(label=label, task=task, group=group, features=list(features), text=text)


def looks_measured(table: Table, name: str, whole_numbers: bool) -> bool:
    """Numbers of which few repeat. Without `whole_numbers`, some must have decimals."""
    distinct = pc.unique(table.text(name)).drop_null()
    if len(distinct) <= max(FEW, len(table) / 2) or not cells.are_numbers(distinct).all():
        return False
    return whole_numbers or pc.any(pc.match_substring_regex(distinct, "[.,]")).as_py()


def _checked(table: Table, label: str, others: list[str]) -> str:
    """A column of numbers called `y` or `target` is as often a coordinate or a price as a class."""
    if label.casefold() in ("label", "class") or _is_text(table, label):
        return label
    is_coordinate = label.casefold() == "y" and "x" in map(str.casefold, others) and len(others) > 1
    if is_coordinate or looks_measured(table, label, whole_numbers=True):
        raise InputError(
            f"{table}: {label!r} looks like a measurement, not a class. Name the column of classes with --label, even "
            "if it is this one. For a regression, add a column named task, and train on the file."
        )
    return label


def _only_classes(table: Table, free: list[str], task: str) -> str:
    """The only column of text, if no column of a few whole numbers could be the label instead."""
    free = [name for name in free if name.casefold() not in ROW_NUMBERS]
    text = [name for name in free if _is_text(table, name)]
    header = pa.array(list(table.cells), pa.string())
    if cells.are_numbers(header).sum() >= max(1, len(header) - 1):
        raise InputError(f"The first line of {table} holds numbers. Put column names above it, or give --label.")
    if len(text) != 1 or task or any(_has_few_values(table, name) for name in free if name not in text):
        raise InputError(
            f"{table} has no column named label. Say with --label which it is: {some_of(list(table.cells), 30)}."
        )
    return text[0]


def _is_text(table: Table, name: str) -> bool:
    column = table.column(name)
    return pa.types.is_string(column.type) and not cells.are_numbers(column.drop_null()).any()


def _has_words(table: Table, name: str) -> bool:
    column = table.column(name)
    return pa.types.is_string(column.type) and not cells.are_numbers(cells.as_numbers(column)).all()


def _has_few_values(table: Table, name: str) -> bool:
    if pa.types.is_nested(table.column(name).type):
        return False
    distinct = pc.unique(table.text(name)).drop_null()
    whole = pc.all(pc.match_substring_regex(distinct, r"^-?\d+$")).as_py()
    return bool(whole) and 1 < len(distinct) <= min(FEW, len(table) / 3)
