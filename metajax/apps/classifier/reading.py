"""What kind of examples `fit` was given, and the reader that their table or list needs."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image

import metajax as mj
from metajax.apps.classifier import inputs
from metajax.apps.classifier.inputs import Input, Labelled, Rows
from metajax.apps.classifier.texts import Texts
from metajax.core.errors import InputError
from metajax.core.tabulate import some_of
from metajax.data.inputs import folders, preparation, rows, tables, texts, trees
from metajax.data.inputs.columns import Columns
from metajax.runs.trained import Trained

LARGEST_SQUARE = 4_096  # a table may have more rows than this, or more inputs, but not both
Place = str | PathLike[str]


def as_rows(support: Input, columns: Columns) -> tables.Table | np.ndarray | None:
    """None for pictures."""
    if isinstance(support, Path):
        return folders.table_of_rows(support, columns)
    if tables.is_frame(support):
        return tables.from_frame(support)
    first: Any = next(iter(support), None) if np.iterable(support) else None
    if isinstance(first, str) and not _are_files_of_pictures(support):
        return replace(texts.as_table(list(support)), sources=np.array([f"text {i}" for i in range(len(support))]))
    if isinstance(first, PathLike) and texts.is_text_file(Path(first)):
        return replace(texts.as_table([texts.read(Path(each)) for each in support]), sources=np.array(support, str))
    if isinstance(first, str | PathLike | Image.Image) or np.ndim(first) > 1:
        return None
    array = inputs.as_array(support)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size or any(columns):
        raise InputError(
            f"An array must be rows of numbers, not {array.dtype}{list(array.shape)}, and its columns have no roles. "
            "For anything else, pass a DataFrame."
        )
    return array


def read_rows(
    table: tables.Table | np.ndarray, y: Any, given: Columns, run: Trained | None, backbone: Place | None
) -> tuple[Rows | Texts, Labelled]:
    if isinstance(table, tables.Table) and table.sources is not None:
        given = given._replace(text=["text"])
    elif run and isinstance(run.spec.contents.inputs, preparation.Texts) and isinstance(table, tables.Table):
        given = given._replace(
            text=given.text or [name for name in run.spec.contents.inputs.columns if name in table.cells]
        )
    reader, labelled = _read(table, y, given, run, backbone)
    if run and isinstance(run.spec.contents.inputs, preparation.Texts) != isinstance(reader, Texts):
        raise InputError(f"The run was trained on {run.spec.source.name}, and only one of that and these is text.")
    if backbone and not isinstance(reader, Texts):
        raise InputError("A backbone is for pictures or texts. If the table has a column of text, name it in --text.")
    return reader, labelled


def _read(
    table: tables.Table | np.ndarray, y: Any, given: Columns, run: Trained | None, backbone: Place | None
) -> tuple[Rows | Texts, Labelled]:
    scaling = run.spec.contents.inputs if run and isinstance(run.spec.contents.inputs, preparation.Rows) else None
    if isinstance(table, np.ndarray):
        if scaling or (run and run.spec.regression):
            raise InputError("The run knows its columns by name, so give it a DataFrame or a file.")
        order = tuple(map(str, range(table.shape[1])))
        reader = Rows(preparation.Rows(tuple(map(preparation.Feature, order)), (), ()), order)
        return reader, reader.labelled(table, y, given)
    if run:
        label, task = (name if name in table.cells else "" for name in (run.spec.source.label, run.spec.source.task))
        given = given._replace(label=given.label or label, task=given.task or task)
    names, regression = None if y is None else inputs.class_names(y, len(table)), bool(run and run.spec.regression)
    if regression and y is not None:
        raise InputError("A regression's target must be a column of the table.")
    found = rows.labelled(table, given, scaling.features if scaling else None, names, regression, as_they_are=bool(run))
    if found.columns.task and not regression:
        raise InputError(
            f"{table} has a task column, so it is a regression. Train on it, and name that run. If the column is "
            "something else, name it in --categories or --ignore."
        )
    order = tuple(name for name in table.cells if name in set(found.columns.features))
    columns = Rows(scaling or preparation.Rows(found.features, (), ()), order, found.columns)
    if scaling or not found.columns.text:
        return columns, inputs.labelled_rows(found)
    if run and found.features:
        raise InputError(f"A run reads the text alone. Name these in --ignore: {some_of(columns.features)}.")
    text_reader = _text_reader(found, columns if found.features else None, run, backbone)
    return text_reader, text_reader.of_rows(found)


def source_of(network: "mj.backbones.Backbone", size: int | None = None) -> "mj.backbones.Source":
    return mj.backbones.Source(network.name, network.revision, size=size)


def _text_reader(found: rows.LabelledRows, others: Rows | None, run: Trained | None, backbone: Place | None) -> Texts:
    loaded = (run and run.spec.backbone) or mj.backbones.load(backbone or mj.backbones.DEFAULT_FOR_TEXT)
    network: Any = mj.backbones.require_for(loaded, "texts")
    if not (run and run.spec.model) or run.spec.model.tune == "frozen":
        return Texts(source_of(network), found.columns, others).changed(network)
    # A run's network takes rows of one length, so that is kept short: twice what the examples mostly need.
    size = 2 * network.usual_size(texts.of_rows(found.table, found.columns.text))
    return Texts(source_of(network, min(size, network.preprocessing.size)), found.columns, embeds=False)


def _are_files_of_pictures(names: Any) -> bool:
    """Only a whole list of such names is taken for paths. Any other strings are texts."""
    return all(
        not isinstance(name, str)
        or PurePath(name).suffix.casefold() in trees.PICTURES
        or (os.path.isfile(name) and trees.is_picture(Path(name)))  # noqa: PTH113  # no text can make it raise
        for name in names
    )


def scaling_for(known: preparation.Rows, x: np.ndarray, run: Trained | None, embeddings: bool) -> preparation.Rows:
    """A run's own, none for embeddings or for a run that has none, and otherwise that of the examples."""
    width = len(known.features)
    if run and known.mean:
        return known
    if run or embeddings:
        if np.isnan(x).any() or any(feature.levels for feature in known.features):
            raise InputError("These rows are used as they are, so they can have no category and no missing value.")
        if run and run.spec.contents.inputs.shape != (width,):
            raise InputError(
                f"The run takes examples of shape {list(run.spec.contents.inputs.shape)}, not {width} columns."
            )
        width += bool(run and run.spec.regression)
        return preparation.Rows(known.features, (0.0,) * width, (1.0,) * width)
    scaling = preparation.Rows.of(known.features, x)
    if min(len(x), *scaling.shape) > LARGEST_SQUARE:
        raise InputError(f"Over {LARGEST_SQUARE} rows of over {LARGEST_SQUARE} features take a trained run.")
    return scaling
