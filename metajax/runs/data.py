"""A data set as a recipe sees it: its kind, and episodes in the shape that a run's model takes."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from metajax import data
from metajax.data.benchmarks import catalogue
from metajax.data.inputs import images
from metajax.data.inputs import tables
from metajax.data.classes import held_out
from metajax.core.errors import InputError
from metajax.runs.method import CHARACTERS
from metajax.runs.method import FEATURES
from metajax.runs.method import PHOTOS
from metajax.runs.method import REGRESSION
from metajax.runs.method import TEXT
from metajax.runs.method import Settings
from metajax.core.sources import Tasks

SINUSOID = "sinusoid"
TEST_QUERIES = 5  # for each class, where the classes are large enough; more only narrows the interval
REGRESSION_TEST_QUERIES = 100
ROLES = ("label", "task", "group", "ignore")  # the settings that name a table's columns


class Data(NamedTuple):
    name: str
    splits: data.Dataset | None  # sinusoids have none
    facts: Settings  # what a run records of it

    def tasks(self, split: str, ways: int, shots: int, queries: int | None = None, usual: int | None = None) -> Tasks:
        """Without `queries`, the `usual` number for a test, or as many as the smallest class allows."""
        regression = self.facts["kind"] == REGRESSION
        usual = usual or (REGRESSION_TEST_QUERIES if regression else TEST_QUERIES)
        if self.splits is None:
            return data.sinusoids(shots, queries or usual)
        classes = getattr(self.splits, split)
        queries = queries or max(1, min(usual, int(classes.counts.min(initial=usual + shots)) - shots))
        try:
            if regression:
                return data.regression_episodes(classes, shots, queries)
            return data.episodes(classes, ways, shots, queries)
        except InputError as error:
            raise InputError(f"{self.name}, split {split}: {error}") from error


def open_data(name: str, settings: Settings) -> Data:
    """Load it as `settings` say. A table that they have no scaling for is scaled by its training split."""
    if name == SINUSOID:
        return Data(name, None, {"kind": REGRESSION, "example_shape": [1]})
    if catalogue.is_table(name):
        return _open_table(name, settings)
    splits = data.load(name, size=settings.get("size") or None)
    shape = splits.all.x.shape[1:]
    kind = TEXT if name == "ptb" else FEATURES if len(shape) != 3 else CHARACTERS if shape[-1] == 1 else PHOTOS
    return Data(name, splits, {"kind": kind, "example_shape": list(shape)})


def open_for_run(name: str, settings: Settings) -> Data:
    """Any data set, made to fit the model of a run."""
    shape, foreign = settings["example_shape"], name != settings["data"]
    pictures = foreign and len(shape) == 3
    opened = open_data(name, {**settings, "size": shape[0]} if pictures else settings)
    if pictures and opened.splits and len(opened.facts["example_shape"]) == 3:
        classes = opened.splits.all
        splits = replace(opened.splits, all=replace(classes, x=images.with_channels(classes.x, shape[-1])))
        opened = Data(name, splits, {**opened.facts, "example_shape": list(splits.all.x.shape[1:])})
    if (opened.facts["kind"] == REGRESSION) != (settings["kind"] == REGRESSION):
        raise InputError(f"A model for {settings['data']} cannot be used on {name}: only one is a regression.")
    if opened.facts["example_shape"] != list(shape):
        found = tuple(opened.facts["example_shape"])
        raise InputError(f"The model takes examples of shape {tuple(shape)}, but {name} has {found}.")
    return opened


def absolute(name: str) -> str:
    """A path in a form that still holds when the run is opened from another folder."""
    path = Path(name).expanduser()
    return name if name == SINUSOID or catalogue.is_named(name) or not path.exists() else str(path.resolve())


def _open_table(name: str, settings: Settings) -> Data:
    table = tables.read(Path(name).expanduser())
    label, task, group, ignore = (settings.get(role, "") for role in ROLES)
    ignored = [] if "features" in settings else tables.Columns.listed(ignore)
    columns = table.roles(tables.Columns(label, task, group, ignored, settings.get("features", ())))
    splits = held_out(table.classes(columns))
    scaling = tables.Scaling(*settings["scaling"]) if "scaling" in settings else tables.Scaling.of(splits.train.x)
    facts = {
        "kind": REGRESSION if columns.task else FEATURES,
        "example_shape": [len(columns.features)],
        **columns._replace(ignore=ignore)._asdict(),
        "scaling": list(scaling),
    }
    return Data(name, replace(splits, all=replace(splits.all, x=scaling(splits.all.x))), facts)
