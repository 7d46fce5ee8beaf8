"""A data set as a run sees it: its kind, and episodes in the form that the run's model takes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from metajax import data
from metajax.core.errors import InputError
from metajax.core.sources import Tasks
from metajax.data.benchmarks import catalogue
from metajax.data.environments.catalogue import ENVIRONMENTS, environments_named
from metajax.data.environments.family import Environments
from metajax.data.inputs import images, preparation, rows, table_files
from metajax.data.inputs.tables import Table
from metajax.methods.recipe import Kind
from metajax.runs.backbones import tuning
from metajax.runs.spec import Contents, Source, Spec

SINUSOID = "sinusoid"
TEST_QUERIES = 5  # for each class, where the classes are large enough; more only narrows the interval
REGRESSION_TEST_QUERIES = 100


class Data(NamedTuple):
    source: Source  # with a table's columns named
    splits: data.Dataset | None  # sinusoids and environments have none
    kind: Kind
    inputs: preparation.Preparation
    environments: Environments | None = None
    prepare: Callable[[data.Classes], data.Classes] = lambda classes: classes  # a split, as the learner takes it

    @property
    def fingerprint(self) -> str:
        if self.environments:
            return self.source.name
        return self.splits.train.fingerprint if self.splits else SINUSOID

    @property
    def contents(self) -> Contents:
        return Contents(self.kind, self.inputs, self.fingerprint, len(self.splits.all) if self.splits else 0)

    def tasks(
        self, split: str, ways: int, shots: int, queries: int | None = None, usual: int | None = None, **shares: Any
    ) -> Tasks:
        """Without `queries`, the `usual` number for a test, or as many as the smallest class allows.

        Any `shares` go to `unequal_episodes`, where one class may get all the queries.
        """
        if self.environments:
            return self.environments
        regression = self.kind == "regression"
        usual = usual or (REGRESSION_TEST_QUERIES if regression else TEST_QUERIES)
        if self.splits is None:
            return data.sinusoids(shots, queries or usual)
        classes = getattr(self.splits, split)
        spare = int(classes.counts.min(initial=ways * usual + shots)) - shots
        queries = queries or max(1, min(usual, spare // ways if shares else spare))
        try:
            if regression:
                return data.regression_episodes(classes, shots, queries)
            sampler = data.unequal_episodes if shares else data.episodes
            return sampler(self.prepare(classes), ways, shots, queries, **shares)
        except InputError as error:
            raise InputError(f"{self.source.name}, split {split}: {error}") from error


def open_data(source: Source) -> Data:
    """For a new run, whose preparation of inputs comes from the training split."""
    return _open(source, None)


def open_for_run(spec: Spec, name: str | None = None) -> Data:
    """The run's own data, or any other, prepared as the run's inputs are."""
    inputs, source = spec.contents.inputs, msgspec.structs.replace(spec.source, name=name or spec.source.name)
    foreign = source.name != spec.source.name
    if foreign and (spec.environments or source.name in ENVIRONMENTS):
        raise InputError(
            f"A run on {spec.source.name} cannot be used on {source.name}: a policy suits its own environment."
        )
    if not foreign and is_path(source.name) and not Path(source.name).exists():
        raise InputError(f"The run's data is no longer at {source.name}. Say where it is now, with --data.")
    if foreign and isinstance(inputs, preparation.Pictures):
        opened = _prepared(_open(Source(source.name, max(inputs.shape[:2])), inputs), inputs)
    elif foreign and not table_files.is_table(Path(source.name)):
        opened = _open(Source(source.name, source.size), inputs)
    elif foreign and Path(source.name).suffix.lower() not in table_files.WORKBOOKS:
        opened = _open(msgspec.structs.replace(source, sheet=""), inputs)
    else:
        opened = _open(source, inputs)
    if (opened.kind == "regression") != spec.regression:
        raise InputError(f"A model for {spec.source.name} cannot be used on {source.name}: only one is a regression.")
    if isinstance(opened.inputs, preparation.Texts) != isinstance(inputs, preparation.Texts):
        raise InputError(f"A model for {spec.source.name} cannot be used on {source.name}: only one is text.")
    if opened.inputs.shape != inputs.shape:
        raise InputError(
            f"The model takes examples of shape {inputs.shape}, but {source.name} has {opened.inputs.shape}."
        )
    if (backbone := spec.backbone) and spec.model:
        return opened._replace(prepare=partial(tuning.examples_for, backbone, spec.model, size=spec.source.size))
    return opened


def is_path(name: str) -> bool:
    return name != SINUSOID and name not in ENVIRONMENTS and not catalogue.is_named(name)


def absolute(name: str) -> str:
    """A path in a form that still holds when the run is opened from another folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if is_path(name) and path.exists() else str(name)


def _open(source: Source, known: preparation.Preparation | None) -> Data:
    if (table := catalogue.table_named(source.name, source.columns)) is not None:
        return _open_table(table, source, known if isinstance(known, preparation.Rows) else None)
    if any(source.columns) and not is_path(source.name):
        raise InputError(f"label, task, group and ignore name columns of a table, which {source.name} is not.")
    if source.name == SINUSOID:
        return Data(source, None, "regression", preparation.Arrays((1,)))
    if source.name in ENVIRONMENTS:
        return Data(
            source, None, ENVIRONMENTS[source.name].kind, preparation.Arrays(()), environments_named(source.name)
        )
    display = known.display if isinstance(known, preparation.Pictures) else None
    entry = catalogue.entry_for(source.name, source.columns, display)
    splits = catalogue.load_entry(entry, source.size or None)
    shape = splits.all.x.shape[1:]
    if len(shape) != 3:
        return Data(source, splits, "text" if source.name == "ptb" else "features", preparation.Arrays(shape))
    inputs = preparation.Pictures.of(splits.train.x, entry.display if entry.items else images.Display())
    return Data(source, splits, "characters" if shape[-1] == 1 else "photos", inputs)


def _prepared(opened: Data, inputs: preparation.Pictures) -> Data:
    if not (opened.splits and isinstance(opened.inputs, preparation.Pictures)) or opened.inputs == inputs:
        return opened
    x = np.stack([inputs(picture) for picture in opened.splits.all.x])
    return opened._replace(splits=opened.splits.with_examples(x), inputs=inputs)


def _open_table(table: Table, source: Source, known: preparation.Rows | None) -> Data:
    columns = source.columns._replace(ignore=(), categories=(), numbers=(), text=()) if known else source.columns
    found = rows.labelled(table, columns, known.features if known else None)
    splits, columns = found.dataset(), found.columns
    source = msgspec.structs.replace(source, label=columns.label, task=columns.task, group=columns.group)
    if columns.text:
        return Data(source, splits, "text", preparation.Texts(tuple(columns.text)))
    inputs = known or preparation.Rows.of(found.features, splits.train.x)
    return Data(
        source, splits.with_examples(inputs(splits.all.x)), "regression" if columns.task else "features", inputs
    )
