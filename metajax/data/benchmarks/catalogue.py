"""Data sets by name."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Batch
from metajax.data.benchmarks import official, penn_treebank, splits
from metajax.data.benchmarks.glyphs import glyphs
from metajax.data.benchmarks.official import Record
from metajax.data.cache import OWN_PREFIX, decoded
from metajax.data.classes import Classes, Dataset, held_out, shuffled
from metajax.data.inputs import folders, images, pictures, rows
from metajax.data.inputs.columns import Columns
from metajax.data.inputs.preparation import Rows
from metajax.data.inputs.tables import Table


class Entry(NamedTuple):
    summary: str
    source: str
    split: Callable[[Classes], Dataset]
    size: int | None = None
    rotations: bool = False
    items: Sequence[folders.Item] = ()  # a user's own pictures
    display: images.Display = images.AS_STORED


def _by_name(val: Sequence[str], test: Sequence[str]) -> Callable[[Classes], Dataset]:
    """A split that lists classes, or families of them: "family/class" matches either half or the whole."""

    def split(classes: Classes) -> Dataset:
        val_names, test_names = (
            [name for name in classes.names if {name, *name.split("/")}.intersection(listed)] for listed in (val, test)
        )
        return Dataset(classes, val_names, test_names)

    return split


def _shuffled_characters(classes: Classes) -> Dataset:
    names = shuffled(classes.names)
    return Dataset(classes, names[1100:1200], names[1200:])


CATALOGUE = {
    "glyphs": Entry("generated stroke glyphs, 180/60/60 classes; no download", "glyphs", held_out, 28),
    "omniglot": Entry(
        "Vinyals' split, 1028/172/423 characters, each in four rotations",
        "omniglot",
        _by_name(splits.OMNIGLOT_VAL, splits.OMNIGLOT_TEST),
        28,
        rotations=True,
    ),
    "omniglot-shuffled": Entry(
        "the MAML and Reptile papers' kind of split, 1100/100/423 characters, each in four rotations",
        "omniglot",
        _shuffled_characters,
        28,
        rotations=True,
    ),
    "omniglot-lake": Entry(
        "Lake's split, 25/5/20 alphabets", "omniglot", _by_name(splits.LAKE_VAL, splits.LAKE_TEST), 28
    ),
    "cifar-fs": Entry("CIFAR-100, 64/16/20 classes", "cifar100", _by_name(splits.CIFAR_FS_VAL, splits.CIFAR_FS_TEST)),
    "fc100": Entry(
        "CIFAR-100 by superclass, 60/20/20 classes", "cifar100", _by_name(splits.FC100_VAL, splits.FC100_TEST)
    ),
    "mini-imagenet": Entry(
        "Ravi's split, 64/16/20 classes; from your own copy",
        "mini-imagenet",
        _by_name(splits.MINI_IMAGENET_VAL, splits.MINI_IMAGENET_TEST),
    ),
    "mnist": Entry("digits 0 to 4 for training and 5 to 9 for testing", "mnist", _by_name((), tuple("56789"))),
    "ptb": Entry("Penn Treebank: a class is a word, an example a sentence without it", "ptb", penn_treebank.split),
}
Name = str | PathLike[str]


def load(
    name: Name,
    *,
    size: int | None = None,
    rotations: bool | None = None,
    per_class: int | None = None,
    columns: Columns | None = None,
) -> Dataset:
    """A data set, split by class. The first call downloads and decodes it.

    Args:
        name: one from `metajax list`, `tfds:NAME`, a folder or zip file with a folder for each class, or
            a table. Texts come as strings, for a backbone's `tokenised` or `embedded`.
        size: resize pictures to this side, in place of the set's usual one.
        rotations: whether quarter turns are classes of their own, in place of the set's usual choice.
        per_class: keep at most this many examples of each class, of a TFDS set or a folder.
        columns: the roles of a table's columns.
    """
    columns = columns or Columns()
    if (table := table_named(name, columns)) is None:
        return load_entry(entry_for(name, columns), size, rotations, per_class)
    found = rows.labelled(table, columns)
    splits = found.dataset()
    if found.columns.text:
        return splits
    return splits.with_examples(Rows.of(found.features, splits.train.x).unscaled(splits.all.x))


def load_entry(entry: Entry, size: int | None, rotations: bool | None = None, per_class: int | None = None) -> Dataset:
    classes, origins = _decoded(entry, size, per_class)
    classes = classes.rotated(entry.rotations if rotations is None else rotations)
    return folders.split(classes, origins) if entry.items else entry.split(classes)


def examples(name: Name, split: str, *, size: int | None = None) -> Batch:
    """A set's official split by example, such as MNIST's "train", as one labelled batch sorted by class."""
    classes, origins = _decoded(entry_for(name), size, None)
    chosen = origins == split
    if not chosen.any():
        raise InputError(f"{name} has no split {split!r}, only {', '.join(np.unique(origins))}.")
    return Batch(as_inputs(classes.x[chosen]), classes.labels[chosen])


def is_named(name: Name) -> bool:
    """A name wins over a folder of that name, which is then ./name."""
    return isinstance(name, str) and (name in CATALOGUE or name.startswith("tfds:"))


def table_named(name: Name, columns: Columns) -> Table | None:
    """None for a name that stands for anything but rows."""
    return None if is_named(name) else folders.table_of_rows(Path(name).expanduser(), columns)


def entry_for(name: Name, columns: Columns | None = None, display: images.Display | None = None) -> Entry:
    """`display` is that of a model's own pictures, if these are to be decoded like them."""
    if is_named(name):
        return CATALOGUE.get(str(name)) or Entry("", str(name), held_out)
    if not (path := Path(name).expanduser()).exists():
        raise InputError(
            f"There is no data set {str(name)!r}. Choose a folder, a table, tfds:NAME or one of {', '.join(CATALOGUE)}."
        )
    items, source = folders.listing(path, columns), OWN_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:24]
    display = pictures.display_for([item.file for item in items], display)
    return Entry("", source, held_out, folders.SIZE, items=items, display=display)


def _decoded(entry: Entry, size: int | None, per_class: int | None) -> tuple[Classes, np.ndarray]:
    require_at_least(1, size=size, per_class=per_class)
    if per_class and entry in CATALOGUE.values():
        raise InputError("per_class is for folders and tfds: sets. A named benchmark is always whole.")
    size = size or entry.size

    def records() -> Iterable[Record]:
        if entry.items:
            return folders.records(entry.items, entry.display, per_class)
        if entry.source == "glyphs":
            return glyphs(size or 28)
        if entry.source == "ptb":
            return penn_treebank.records()
        if entry.source in official.READERS:
            return official.READERS[entry.source]()
        import metajax.data.benchmarks.tfds as tfds  # slow, and a cached set does not need it

        return tfds.stock_records(entry.source.removeprefix("tfds:"), per_class)

    name = entry.source + (f"-first{per_class}" if per_class else "")
    classes, origins = decoded(
        name, size, records, folders.signature(entry.items, entry.display) if entry.items else "only"
    )
    # A benchmark stays as its makers published it, with the few copies that it has.
    return replace(classes, groups_copies=entry not in CATALOGUE.values()), origins
