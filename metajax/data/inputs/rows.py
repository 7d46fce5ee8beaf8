"""A table's rows as labelled examples."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metajax.core.errors import InputError, Problems
from metajax.core.tabulate import counted, printable, some_of
from metajax.data.classes import Classes, Dataset, by_class, held_out, naming_contradictions
from metajax.data.inputs import cells, features, texts
from metajax.data.inputs.columns import Columns, looks_measured, roles
from metajax.data.inputs.preparation import Feature
from metajax.data.inputs.tables import Table

SURELY_NO_CHANCE = 20  # rows, in all of which a column agrees with the label
log = logging.getLogger(__name__)


class LabelledRows(NamedTuple):
    columns: Columns
    features: tuple[Feature, ...]
    values: np.ndarray  # as `features.values` gives them. A regression's target is the last
    names: np.ndarray  # of each row's class, or of its task
    groups: np.ndarray | None
    table: Table  # without the rows that have no label

    def classes(self) -> Classes:
        """In an order that does not depend on the rows' own."""
        if self.columns.text:
            return self._texts()
        order = np.lexsort([*([] if self.groups is None else [self.groups]), *self.values.T])
        classes = by_class(order[:, None], self.names[order], None if self.groups is None else self.groups[order])
        return replace(classes, x=self.values[classes.x[:, 0]])

    def _texts(self) -> Classes:
        if self.features or self.columns.task:
            others = some_of([feature.name for feature in self.features] or [self.columns.task])
            raise InputError(f"{self.table}: episodes of text take no other columns. Name these in --ignore: {others}.")
        x = np.array(texts.of_rows(self.table, self.columns.text), np.dtypes.StringDType())
        groups = np.full(len(x), "") if self.groups is None else self.groups
        order = sorted(range(len(x)), key=lambda i: (x[i], groups[i]))
        return by_class(x[order], self.names[order], None if self.groups is None else groups[order])

    def dataset(self) -> Dataset:
        return held_out(self.classes() if self.columns.task else naming_contradictions(self.classes()))


def labelled(
    table: Table,
    given: Columns,
    known: Sequence[Feature] | None = None,
    y: np.ndarray | None = None,
    regression: bool = False,
    as_they_are: bool = False,
) -> LabelledRows:
    """All that is wrong with the table is raised as one error.

    Args:
        known: the features of a model that exists. Otherwise they are found, and logged.
        y: each row's class, if no column has it.
        regression: whether the label is a real number even without a column of tasks.
        as_they_are: whether each column is a number that a model takes, even if it never varies here.
    """
    with Problems(*table.problems) as problems:
        columns = roles(
            table, given._replace(features=[each.name for each in known or ()] or given.features), y is None
        )
        if y is None:
            table = _with_labels(table, columns.label, regression or bool(columns.task))
        names, groups = np.full(len(table), ""), None
        with problems.noting():
            names = y if y is not None else _names(table, columns, regression)
        with problems.noting():
            groups = table.names(columns.group) if columns.group else None
        if known is None:
            columns = columns._replace(text=texts.in_reading_order(table, columns.text))
        found = features.find(table, columns, len(set(names.tolist())), as_they_are) if known is None else None
        used = found.features if found else tuple(known or ())
        if regression or columns.task:  # the target has a say in the decimal mark
            values = features.values(table, [*used, Feature(columns.label)])
        else:
            values = found.values if found else features.values(table, used)
    if found:
        for role in filter(lambda role: getattr(columns, role), ("label", "task", "group")):
            log.info("%s: %s", role, printable(getattr(columns, role)))
        if columns.text:
            log.info("text: %s", some_of(columns.text))
        features.say_found(found)
        for name in sorted(set(cells.MISSING).intersection(names.tolist())):
            log.warning("%r is taken to be a class. If it marks a missing label, leave those cells blank.", name)
        _say_copies_of_the_label(found, names)
    return LabelledRows(columns, used, values, names, groups, table)


def _with_labels(table: Table, label: str, is_number: bool) -> Table:
    filled = np.asarray(cells.as_numbers(table.column(label)).is_valid()) if is_number else table.filled(label)
    if not filled.any():
        raise InputError(f"{table}, column {label!r} is blank, so there is nothing to learn from.")
    if not filled.all():
        log.warning("left out: %s with no %s", counted(int((~filled).sum()), "row"), printable(label))
    return table.only(filled)


def _names(table: Table, columns: Columns, regression: bool) -> np.ndarray:
    if columns.task or regression:
        return table.names(columns.task) if columns.task else np.full(len(table), "")
    if looks_measured(table, columns.label, whole_numbers=False):
        raise InputError(
            f"{table}: {columns.label!r} looks like a measurement, not a class. For a regression, add a column "
            "named task, and train on the file."
        )
    return table.names(columns.label)


def _say_copies_of_the_label(found: features.Found, names: np.ndarray) -> None:
    classes, firsts, y = np.unique(names, return_index=True, return_inverse=True)
    if len(names) >= max(SURELY_NO_CHANCE, 2 * len(classes)):
        for i in np.flatnonzero((found.values[firsts][y] == found.values).all(0)):
            if len(set(found.values[firsts, i])) == len(classes) > 1:
                log.warning(
                    "%r says the same as the label. If it is not known when predicting, name it in --ignore.",
                    found.features[i].name,
                )
