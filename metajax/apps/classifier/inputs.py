"""How pictures and the rows of a table become what a classifier computes with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

import metajax as mj
from metajax.core.batches import as_inputs
from metajax.core.errors import InputError
from metajax.data.inputs import folders, images, preparation, tables

THUMBNAIL = 64
Input = str | PathLike[str] | np.ndarray | Image.Image


class Encoded(NamedTuple):
    names: list[str]  # of the inputs
    x: np.ndarray
    thumbnails: np.ndarray | None = None
    tasks: np.ndarray | None = None  # of a table's rows, if it has that column


@dataclass(frozen=True, eq=False)
class Pictures:
    """A backbone's embeddings, or else pixels as a run's preparation makes them."""

    backbone: str | None = None
    revision: str | None = None
    pixels: preparation.Pictures | None = None

    @staticmethod
    def of(network: "mj.backbones.Backbone") -> "Pictures":
        pictures = Pictures(network.name, network.revision)
        vars(pictures)["network"] = network  # it is loaded already
        return pictures

    @cached_property
    def network(self) -> "mj.backbones.Backbone":
        return mj.backbones.load(str(self.backbone), self.revision)

    def encode(self, inputs: Sequence[Input]) -> Encoded:
        """Files, folders, zip files, Pillow images and `uint8` arrays."""
        items: list[Any] = []
        for item in inputs:
            if not isinstance(item, str | PathLike):
                items.append(item)
            elif tables.is_table(path := Path(item).expanduser()):
                raise InputError(f"This classifier takes pictures, but {path} is a table.")
            elif not (files := folders.files_in(path)):
                raise InputError(f"{path} has no pictures.")
            else:
                items += files
        return self.encode_files(items)

    def encode_files(self, items: Sequence[Any]) -> Encoded:
        prepare = self.pixels or self.network.preprocessing.cropped
        thumbnails = []

        def prepared() -> Iterator[np.ndarray]:
            for picture in folders.pictures(items, prepare):
                colour = Image.fromarray(images.with_channels(picture[None], 3)[0])
                thumbnails.append(np.asarray(ImageOps.fit(colour, (THUMBNAIL, THUMBNAIL))))
                yield picture

        x = self.network.embed_cropped(prepared()) if self.backbone else as_inputs(np.stack(list(prepared())))
        return Encoded([folders.name_of(item, i) for i, item in enumerate(items)], x, np.stack(thumbnails))


@dataclass(frozen=True, eq=False)
class Rows:
    """The `features`, found by name in any order of columns, and scaled."""

    columns: preparation.Rows
    task: str = ""

    @property
    def features(self) -> Sequence[str]:
        return self.columns.features

    def encode(self, inputs: Sequence[Input | tables.Table]) -> Encoded:
        """CSV files, and arrays whose columns are in the order of `features`."""
        names, x, tasks = zip(*(row for item in inputs for row in self._rows(item)), strict=True)
        return Encoded(list(names), self.columns(np.array(x)), tasks=np.array(tasks))

    def _rows(self, item: Input | tables.Table) -> Iterable[tuple[str, np.ndarray, str]]:
        if isinstance(item, tables.Table):
            tasks = item.text(self.task) if self.task else [""] * len(item.lines)
            return zip([f"{item.path}:{line}" for line in item.lines], item.numbers(self.features), tasks, strict=True)
        if not isinstance(item, str | PathLike):
            x = np.atleast_2d(np.asarray(item, float))
            if x.shape[1:] != (len(self.features),) or not np.isfinite(x).all() or not x.size or self.task:
                wanted = ", ".join([*self.features, *filter(None, [self.task])])
                raise InputError(f"Expected a CSV file, or rows of finite numbers, for the columns {wanted}.")
            return [(f"row {i}", row, "") for i, row in enumerate(x)]
        if not tables.is_table(path := Path(item).expanduser()):
            raise InputError(f"This classifier takes CSV files, which {path} is not.")
        return self._rows(tables.read(path))
