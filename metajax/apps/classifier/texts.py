"""How texts, and any columns beside them, become what a classifier computes with."""

import os
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import metajax as mj
from metajax.apps.classifier.inputs import (
    Encoded,
    Input,
    Labelled,
    OverBackbone,
    Rows,
    as_table,
    class_names,
    is_table_like,
    roles_in,
)
from metajax.core.errors import InputError, Problems
from metajax.data.inputs import rows, table_files, tables, texts
from metajax.data.inputs.columns import Columns


@dataclass(frozen=True, eq=False)
class Texts(OverBackbone):
    """An encoded text is its tokens, and then the values of any other columns."""

    backbone: "mj.backbones.Source"
    roles: Columns = field(default_factory=lambda: Columns(text=["text"]))  # of the table that was fitted
    others: Rows | None = None
    embeds: bool = True  # or else a run's network takes the tokens

    def inputs(self, x: np.ndarray) -> np.ndarray:
        tokens, values = self.parts(x)
        z = self.network.embed_prepared(tokens) if self.embeds else tokens
        return np.hstack([z, self.others.inputs(values)]) if self.others else z

    def parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the values."""
        tokens, values = np.split(x, [self.network.preprocessing.size], 1)
        return tokens.astype(np.int32), values

    def encode(self, inputs: Input, sheet: str = "", thumbnails: bool = False) -> Encoded:
        """Strings are texts. Paths are tables, .txt files, or folders of them."""
        if isinstance(inputs, str) and os.path.exists(inputs) and Path(inputs).suffix:  # noqa: PTH110  # never raises
            raise InputError(f"{inputs!r} names a file. Pass Path({inputs!r}) to read it, or [{inputs!r}] as a text.")
        items = [inputs] if is_table_like(inputs) or not np.iterable(inputs) else list(inputs)
        if all(isinstance(item, str) for item in items):
            return self._of_texts(items, items)
        parts = [self._encoded(item, sheet) for item in items]
        return Encoded([name for part in parts for name in part.names], np.concatenate([part.x for part in parts]))

    def labelled(self, source: Input, y: Any, columns: Columns, regression: bool = False) -> Labelled:
        """The label and group are in the columns that they were in when fitting, unless others are given."""
        if not is_table_like(source):
            encoded = self.encode(source)
            return Labelled(encoded, class_names(y, len(encoded.x)))
        folder = None if tables.is_frame(source) else texts.folder_as_table(Path(source).expanduser())
        table = folder or as_table(source, columns.sheet)
        roles = roles_in(table, columns, self.roles)._replace(text=columns.text or self._text_of(table))
        known = self.others.columns.features if self.others else ()
        names = None if y is None else class_names(y, len(table))
        return self.of_rows(rows.labelled(table, roles, known, names, regression))

    def of_rows(self, found: rows.LabelledRows) -> Labelled:
        x = self._joined(texts.of_rows(found.table, found.columns.text), found.values)
        return Labelled(Encoded(found.table.row_names(), x), found.names, found.groups)

    def with_levels_of(self, source: Input) -> "Texts":
        return self.changed(others=self.others.with_levels_of(source)) if self.others else self

    def _encoded(self, item: Input, sheet: str) -> Encoded:
        if isinstance(item, str):
            return self._of_texts([item], [item])
        if isinstance(item, PathLike):
            if not (item := Path(item).expanduser()).exists():
                raise InputError(f"There is no folder or file {item}. To classify those very words, pass --string.")
            if texts.is_text_file(item):
                return self._of_texts([texts.read(item)], [str(item)])
            if not table_files.is_table(item):
                is_folder = item.is_dir() or item.suffix.lower() == ".zip"
                if not (files := texts.files_in(item) if is_folder else []):
                    raise InputError(f"This classifier takes tables and .txt files, and {item} is or has none.")
                return self._of_texts([texts.read(file) for file in files], [str(file) for file in files])
        elif not tables.is_frame(item):
            raise InputError(f"This classifier takes strings, paths and DataFrames, not a {type(item).__name__}.")
        table = as_table(item, sheet)
        with Problems(*table.problems):
            contents = texts.of_rows(table, self._text_of(table))
        values = self.others.encode(table).x if self.others else None
        return Encoded(table.row_names(), self._joined(contents, values))

    def _of_texts(self, contents: list[str], names: list[str]) -> Encoded:
        if self.others:
            raise InputError(f"This classifier takes a table, with {', '.join(self.others.features)} beside the text.")
        return Encoded(names, self._joined(texts.of_rows(texts.as_table(contents), ["text"]), None))

    def _text_of(self, table: tables.Table) -> list[str]:
        """A folder's texts have no column name of their own."""
        return list(self.roles.text) if table.sources is None else ["text"]

    def _joined(self, contents: list[str], values: np.ndarray | None) -> np.ndarray:
        tokens = self.network.preprocessing(contents)
        return np.hstack([tokens, values]) if self.others and values is not None else tokens
