"""The labelled examples that a classifier is fitted to."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from metajax.apps.classifier.inputs import Labelled
from metajax.data.classes import Classes


class Examples(NamedTuple):
    """In an order that depends on their contents alone, so that no file's name or place changes a bit of the result."""

    x: np.ndarray  # embeddings, a run's pixels, or a table's values
    y: np.ndarray  # an index into the classifier's `names`
    groups: np.ndarray  # a number for each example's patient, say, or 0 if it has none
    targets: np.ndarray | None = None  # of a regression, whose `names` are tasks
    thumbnails: np.ndarray | None = None

    @staticmethod
    def of(
        new: Labelled, earlier: "Examples | None" = None, earlier_names: tuple[str, ...] = ()
    ) -> tuple[tuple[str, ...], "Examples"]:
        """The names of the classes, and the examples."""
        groups = np.zeros(len(new.truth), np.int64) if new.groups is None else _numbered(new.groups)
        found = Examples(new.encoded.x, new.truth, groups, new.targets, new.encoded.thumbnails)
        if earlier:
            found = jax.tree.map(
                lambda *a: np.concatenate(a), earlier._replace(y=np.array(earlier_names)[earlier.y]), found
            )
        names, y = np.unique(found.y, return_inverse=True)
        arrays = [a for a in (found.x, found.targets, found.thumbnails) if a is not None]
        order = sorted(range(len(y)), key=lambda i: (y[i], [a[i].tobytes() for a in arrays], found.groups[i]))
        return tuple(names.tolist()), jax.tree.map(lambda a: a[order], found._replace(y=y.astype(np.int32)))

    def left_out_together(self, is_table: bool) -> np.ndarray:
        """`int[n]`: the same for a group, and for copies. Rows of few possible values are alike by chance."""
        counts, rows = np.bincount(self.y), np.arange(len(self.y))
        by_chance = is_table and sum(np.log(len(np.unique(column))) for column in self.x.T) <= np.log(len(rows))
        groups = np.unique(np.where(self.groups == 0, -1 - rows, self.groups), return_inverse=True)[1]
        classes = Classes(self.x, counts, ("",) * len(counts), rows, groups=groups, groups_copies=not by_chance)
        return np.asarray(classes.kept_apart)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(a.tobytes() for a in jax.tree.leaves(self))).hexdigest()[:32]


def _numbered(names: np.ndarray) -> np.ndarray:
    """A name has the same positive number in any file, so that examples can be added to its group later."""
    return np.array([int(hashlib.sha256(name.encode()).hexdigest()[:15], 16) if name else 0 for name in names.tolist()])
