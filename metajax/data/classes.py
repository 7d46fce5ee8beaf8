"""Examples grouped by class, and their split into training, validation and test classes."""

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from metajax.core.errors import InputError
from metajax.data import disk

FEWEST_HELD_OUT = 5  # classes in a validation or test split, so that it fills a 5-way episode


@dataclass(frozen=True, eq=False)
class Classes:
    """Examples sorted by class. `uint8` examples are pixels, and enter episodes as floats from 0 to 1."""

    x: Any  # [examples, ...]: an array, or if there are too many, `disk.OnDisk`
    counts: np.ndarray  # int[classes]: examples in each
    names: tuple[str, ...]
    ids: np.ndarray  # int[classes]: numbers that are unique across the splits of a data set
    rotations: int = 1  # 4 makes each quarter turn a class of its own
    groups: np.ndarray | None = None  # int[examples]: a patient, say, who is never in both support and query
    groups_copies: bool = False  # whether exact copies within a class count as a group too
    origin: str | None = None  # if these are embeddings: the fingerprint of the examples behind them

    def __len__(self) -> int:
        return len(self.names) * self.rotations

    def __repr__(self) -> str:
        return f"Classes({len(self)} classes, {len(self.x)} examples of shape {self.x.shape[1:]})"

    @property
    def is_text(self) -> bool:
        """Whether `x` is a string for each example."""
        return isinstance(self.x.dtype, np.dtypes.StringDType)

    @property
    def starts(self) -> np.ndarray:
        """Where each class begins in `x`."""
        return np.cumsum(self.counts) - self.counts

    @property
    def labels(self) -> np.ndarray:
        """Each example's class, as an index into `names`."""
        return np.repeat(np.arange(len(self.names)), self.counts)

    @cached_property
    def fingerprint(self) -> str:
        """Changes if anything does that an episode could show."""
        digest = hashlib.sha256(repr((self.x.shape, self.counts.tolist(), self.names, self.rotations)).encode())
        for block in disk.blocks(self.digests if self.is_text else self.x):
            digest.update(block.data)
        digest.update(b"" if self.groups is None else self.groups.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def digests(self) -> np.ndarray:
        """`uint64[examples]`: equal for exact copies."""
        arrays = (row.tobytes() for block in disk.blocks(self.x) for row in block)
        rows = (text.encode() for text in self.x.tolist()) if self.is_text else arrays
        return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), "<u8")

    @cached_property
    def kept_apart(self) -> np.ndarray | None:
        """`int[examples]`: no number is in both the support set and the queries. It joins groups and copies."""
        if not self.groups_copies:
            return self.groups
        contents = np.unique(self.digests, return_inverse=True)[1]
        distinct, copies = np.unique(self.labels * len(contents) + contents, return_inverse=True)
        if len(distinct) == len(copies):
            return self.groups
        if self.groups is None:
            return copies
        from scipy.sparse import coo_array, csgraph

        groups = len(distinct) + np.unique(self.groups, return_inverse=True)[1]
        links = coo_array((np.ones(len(copies)), (copies, groups)), (groups.max() + 1,) * 2)
        return csgraph.connected_components(links, directed=False)[1][copies]

    def subset(self, names: Iterable[str]) -> "Classes":
        """Only the named classes, in their present order."""
        wanted = set(names)
        if missing := sorted(wanted - set(self.names)):
            raise InputError(f"The data lacks {len(missing)} of the classes needed, such as {missing[0]!r}.")
        kept = np.array([name in wanted for name in self.names], bool)
        names = tuple(name for name in self.names if name in wanted)
        rows = kept[self.labels]
        groups = None if self.groups is None else self.groups[rows]
        x, counts, ids = disk.take(self.x, rows), self.counts[kept], self.ids[kept]
        return replace(self, x=x, counts=counts, names=names, ids=ids, groups=groups, origin=None)

    def first(self, count: int) -> "Classes":
        """At most `count` examples of each class. A named set's examples are in no meaningful order."""
        rows = np.arange(len(self.x)) - self.starts[self.labels] < count
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, x=disk.take(self.x, rows), counts=np.minimum(self.counts, count), groups=groups, origin=None
        )

    def families(self) -> list[list[str]]:
        """The names, gathered by what precedes their "/": Omniglot's alphabets, CIFAR's superclasses."""
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(name.rpartition("/")[0], []).append(name)
        return list(found.values())

    def rotated(self, rotate: bool = True) -> "Classes":
        """With, or without, the three quarter turns of each class as new classes."""
        if rotate and (self.x.ndim != 4 or self.x.shape[1] != self.x.shape[2]):
            raise InputError(f"Only square images can be rotated, not examples of shape {self.x.shape[1:]}.")
        return replace(self, rotations=4 if rotate else 1)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three splits that share no class, and `all` their classes together."""

    all: Classes
    val_names: Sequence[str]
    test_names: Sequence[str]

    def __post_init__(self) -> None:
        if shared := sorted(set(self.val_names) & set(self.test_names)):
            raise InputError(f"Class {shared[0]!r} is in both the validation and the test split.")

    def with_examples(self, x: np.ndarray) -> "Dataset":
        """The same splits, with each example of `all` replaced."""
        return replace(self, all=replace(self.all, x=x))

    @cached_property
    def train(self) -> Classes:
        return self.all.subset(set(self.all.names) - {*self.val_names, *self.test_names})

    @cached_property
    def val(self) -> Classes:
        return self.all.subset(self.val_names)

    @cached_property
    def test(self) -> Classes:
        return self.all.subset(self.test_names)


def from_arrays(x: Any, y: Any, groups: Any = None) -> Dataset:
    """Group examples `x`, an array or a list of strings, by their labels `y`, and hold out classes.

    A fifth of the classes, and at least five, go to each of validation and test. With fewer than 15
    classes, half go to test and none to validation. `.all` keeps them together. Examples with the same
    entry in `groups`, such as frames of one video, and exact copies, never fall on both sides of an episode. A large
    `np.memmap` stays on disk.
    """
    return held_out(naming_contradictions(by_class(x, y, groups)))


def by_class(x: Any, y: Any, groups: Any = None) -> Classes:
    """Sort examples by class, keeping their order within each."""
    is_text = np.iterable(x) and isinstance(next(iter(x), None), str)
    x = x if isinstance(x, np.memmap) else np.asarray(list(x), np.dtypes.StringDType()) if is_text else np.asarray(x)
    y = np.asarray(y)
    if y.ndim != 1 or x.ndim < 2 - is_text or len(x) != len(y) or not len(y):
        raise InputError(f"Expected one label for each row of x, but x has shape {x.shape} and y {y.shape}.")
    if x.dtype.kind not in "biuf" and not is_text:
        raise InputError(f"Examples must be numbers or strings, not {x.dtype}.")
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind == "f":
            finite = np.concatenate([np.isfinite(block).reshape(len(block), -1).all(1) for block in disk.blocks(array)])
            if not finite.all():
                raise InputError(f"Row {finite.argmin()} of {name} is NaN or infinite.")
    names, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    order = np.argsort(labels, kind="stable")
    if groups is not None:
        if np.shape(groups) != y.shape:
            raise InputError(f"Expected one group for each of {len(y)} examples, not {np.shape(groups)}.")
        groups = np.unique(groups, return_inverse=True)[1][order]
    return Classes(
        disk.take(x, order), counts, tuple(map(str, names)), np.arange(len(names)), groups=groups, groups_copies=True
    )


def naming_contradictions(classes: Classes) -> Classes:
    """Warn of an example that is in two classes. Rows of few values can be so by right."""
    order = np.argsort(classes.digests, kind="stable")
    digests, labels = classes.digests[order], classes.labels[order]
    if len(at := np.flatnonzero((digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1]))):
        first, second = (classes.names[label] for label in labels[at[0] : at[0] + 2])
        count = len(np.unique(digests[at]))
        warnings.warn(
            f"{count} examples are in more than one class, such as one in {first!r} and {second!r}.", stacklevel=3
        )
    return classes


def held_out(classes: Classes) -> Dataset:
    """The split that `from_arrays` describes. It depends on the names alone."""
    names = shuffled(classes.names)
    if len(names) < 3 * FEWEST_HELD_OUT:
        return Dataset(classes, (), names[: len(names) // 2])
    share = max(FEWEST_HELD_OUT, len(names) // 5)
    return Dataset(classes, names[share : 2 * share], names[:share])


def shuffled(names: Iterable[str]) -> list[str]:
    """An arbitrary order that is the same on every machine and in every version."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
