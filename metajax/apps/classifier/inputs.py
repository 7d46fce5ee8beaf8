"""How pictures and the rows of a table become what a classifier computes with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

import metajax as mj
from metajax.core.batches import as_inputs
from metajax.core.errors import InputError, Problems, first_line
from metajax.core.tabulate import some_of
from metajax.data.inputs import features, folders, images, pictures, preparation, rows, table_files, tables
from metajax.data.inputs.columns import Columns, looks_measured

THUMBNAIL = 64
Input = Any  # a path, an array, a Pillow image or a DataFrame


class Encoded(NamedTuple):
    names: list[str]  # of the inputs
    x: np.ndarray  # embeddings, a run's pixels, or a table's values
    thumbnails: np.ndarray | None = None
    tasks: np.ndarray | None = None  # of a table's rows, if it has that column

    def part(self, rows: slice) -> "Encoded":
        return Encoded(*(None if each is None else each[rows] for each in self))  # type: ignore[arg-type]


class Labelled(NamedTuple):
    encoded: Encoded
    truth: np.ndarray  # each input's class, or its task
    groups: np.ndarray | None = None
    targets: np.ndarray | None = None  # of a regression, in its own unit


class OverBackbone:
    """A reader that loads its backbone when it is first needed."""

    backbone: Any

    @cached_property
    def network(self) -> "mj.backbones.Backbone":
        return self.backbone.load()

    def changed(self, network: "mj.backbones.Backbone | None" = None, **fields: Any) -> Self:
        """With other fields, and this network or the one that is given."""
        new = replace(self, **fields)  # type: ignore[type-var]
        vars(new)["network"] = network or self.network
        return new


@dataclass(frozen=True, eq=False)
class Pictures(OverBackbone):
    """A backbone's embeddings, pixels as a run's preparation makes them, or the embeddings of those."""

    display: images.Display
    backbone: "mj.backbones.Source | None" = None
    pixels: preparation.Pictures | None = None
    as_crops: bool = False  # whether they are encoded only as far as the backbone's input, for fine-tuning

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return self.network.embed_prepared(x) if self.as_crops else x

    def encode(self, inputs: Input, sheet: str = "", thumbnails: bool = True) -> Encoded:
        """Files, folders, zip files, Pillow images and `uint8` arrays."""
        is_batch = isinstance(inputs, list | tuple) or (isinstance(inputs, np.ndarray) and inputs.ndim == 4)
        items: list[Any] = []
        for item in inputs if is_batch else [inputs]:
            if not isinstance(item, str | PathLike):
                items.append(item)
            elif table_files.is_table(path := Path(item).expanduser()):
                raise InputError(f"This classifier takes pictures, but {path} is a table.")
            elif not (files := folders.files_in(path)):
                raise InputError(f"{path} has no pictures.")
            else:
                items += files
        return self.encode_files(items, thumbnails)

    def encode_files(self, items: Sequence[Any], thumbnails: bool = True) -> Encoded:
        prepare, small = self.pixels or self.network.preprocessing.cropped, []

        def prepared() -> Iterator[np.ndarray]:
            for picture in pictures.decoded(items, self.display, prepare):
                if thumbnails:
                    colour = Image.fromarray(images.with_channels(picture[None], 3)[0])
                    small.append(np.asarray(ImageOps.fit(colour, (THUMBNAIL, THUMBNAIL))))
                yield picture

        if self.backbone and not self.as_crops:
            x = (self.network.embed if self.pixels else self.network.embed_prepared)(prepared())
        else:
            x = np.stack(list(prepared())) if self.as_crops else as_inputs(np.stack(list(prepared())))
        names = [pictures.name_of(item, i) for i, item in enumerate(items)]
        return Encoded(names, np.asarray(x), np.stack(small) if thumbnails else None)

    def labelled(self, source: Input, y: Any, columns: Columns) -> Labelled:
        return self.of_items(picture_items(source, y, columns))

    def of_items(self, items: Sequence[folders.Item]) -> Labelled:
        _, names, files, groups = zip(*items, strict=True)
        return Labelled(self.encode_files(files), np.array(names), np.array(groups))


@dataclass(frozen=True, eq=False)
class Rows:
    """The features, found by name in any order of columns."""

    columns: preparation.Rows
    order: tuple[str, ...]  # of an array's columns: as when fitting, with any that were left out
    roles: Columns = field(default_factory=Columns)  # the label, task and group of the table that was fitted

    @property
    def features(self) -> list[str]:
        return [feature.name for feature in self.columns.features]

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return self.columns(x)

    def encode(self, inputs: Input, sheet: str = "", thumbnails: bool = False) -> Encoded:
        """Tables in files, DataFrames, and arrays."""
        is_list = isinstance(inputs, list | tuple) and (is_table_like(inputs[0]) or np.ndim(inputs[0]) == 2)
        if is_list and isinstance(inputs[0], str) and not table_files.is_table(Path(inputs[0])) and len(inputs) > 1:
            is_list = Path(inputs[0]).exists()  # or else it is one row, which begins with a category
        parts = [self._encoded(item, sheet) for item in (inputs if is_list else [inputs])]
        x = np.concatenate([part.x for part in parts]) if len(parts) > 1 else parts[0].x
        features.say_gaps(self.columns.features, x)
        tasks = np.concatenate([part.tasks for part in parts]) if self.roles.task else None  # type: ignore[misc]
        return Encoded([name for part in parts for name in part.names], x, tasks=tasks)

    def labelled(self, source: Input, y: Any, columns: Columns, regression: bool = False) -> Labelled:
        """The label, task and group are in the columns that they were in when fitting, unless others are given."""
        if not is_table_like(source):
            encoded = self._encoded(source, "")
            return Labelled(encoded, class_names(y, len(encoded.x)))
        table = as_table(source, columns.sheet)
        names = None if y is None else class_names(y, len(table))
        roles = roles_in(table, columns, self.roles)
        return labelled_rows(rows.labelled(table, roles, self.columns.features, names, regression))

    def with_levels_of(self, source: Input) -> "Rows":
        """Knowing that table's categories too. It must be scaled anew."""
        if not is_table_like(source):
            return self
        table = as_table(source, "")
        known = tuple(features.with_new_levels(table, feature) for feature in self.columns.features)
        return replace(self, columns=preparation.Rows(known, (), ()))

    def _encoded(self, item: Input, sheet: str) -> Encoded:
        if not is_table_like(item):
            names, array = self._array(item)
            if array.dtype.kind in "biuf" and not any(each.levels or each.pattern for each in self.columns.features):
                position = {name: i for i, name in enumerate(names)}
                x = as_values(array[:, [position[name] for name in self.features]])
                return Encoded([f"row {i}" for i in range(len(x))], x)
            text = ([None if cell is None else str(cell) for cell in column] for column in array.T.tolist())
            item = pa.table([pa.array(column, pa.string()) for column in text], names=names)
        table = as_table(item, sheet)
        with Problems(*table.problems) as problems:
            with problems.noting():
                tasks = table.names(self.roles.task) if self.roles.task else None
            x = features.values(table, self.columns.features)
        return Encoded(table.row_names(), x, tasks=tasks)

    def _array(self, item: Input) -> tuple[list[str], np.ndarray]:
        """With the names of its columns. It may have those that were left out, or not."""
        array, used = np.atleast_2d(as_array(item)), set(self.features)
        for names in (list(self.order), [name for name in self.order if name in used]):
            if array.shape[1:] == (len(names),) and array.size and not self.roles.task:
                return names, array
        wanted = some_of([*self.order, *filter(None, [self.roles.task])], 30)
        raise InputError(f"Expected a table, or rows with the columns {wanted}, not an array of shape {array.shape}.")


def roles_in(table: tables.Table, given: Columns, fitted: Columns) -> Columns:
    """The label, task and group that are given, or else those of the table that was fitted, if this one has them."""
    label, task, group = (new or old * (old in table.cells) for new, old in zip(given[:3], fitted[:3], strict=True))
    return Columns(label, task, group, given.ignore)


def is_table_like(source: Input) -> bool:
    return isinstance(source, str | PathLike) or tables.is_frame(source)


def as_table(source: Input, sheet: str) -> tables.Table:
    if tables.is_frame(source):
        return tables.from_frame(source)
    if not table_files.is_table(path := Path(source).expanduser()):
        raise InputError(f"This classifier takes tables, which {path} is not.")
    return table_files.read(path, sheet)


def as_array(source: Input) -> np.ndarray:
    try:
        return np.asarray(source)
    except ValueError as error:
        raise InputError(f"The rows must all have one length: {first_line(error)}") from error


def as_values(array: np.ndarray) -> np.ndarray:
    """NaN is a missing value."""
    if np.isinf(x := array.astype(np.float64)).any():
        raise InputError(f"Row {np.isinf(x).any(1).argmax()} has an infinite number.")
    return x


def labelled_rows(found: rows.LabelledRows) -> Labelled:
    x, targets = np.split(found.values, [len(found.features)], 1)
    encoded = Encoded(found.table.row_names(), x, tasks=found.names)
    return Labelled(encoded, found.names, found.groups, targets if targets.size else None)


def class_names(y: Any, count: int) -> np.ndarray:
    """As a table's column of them would be read."""
    if y is None or np.shape(y) != (count,):
        raise InputError(f"Expected y to have a class for each of the {count} examples, not shape {np.shape(y)}.")
    try:
        table = tables.from_frame(pa.table({"y": pa.array(np.asarray(y), from_pandas=True)}))
    except pa.ArrowException as error:
        raise InputError(f"The classes in y must be all text or all numbers: {first_line(error)}") from error
    if looks_measured(table, "y", whole_numbers=False):
        raise InputError("y looks like a measurement, not like classes.")
    return table.names("y")


def picture_items(source: Input, y: Any, columns: Columns) -> list[folders.Item]:
    if isinstance(source, str | PathLike):
        if y is not None:
            raise InputError(f"The pictures in {source} have their own classes, so there can be no y.")
        return folders.listing(Path(source).expanduser(), columns)
    files = [Path(each).expanduser() if isinstance(each, str | PathLike) else each for each in source]
    return [
        folders.Item("train", str(name), file) for name, file in zip(class_names(y, len(files)), files, strict=True)
    ]
