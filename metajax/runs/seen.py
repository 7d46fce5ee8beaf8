"""The classes that a run has trained on, so that they are never scored as unseen, whatever file they come from."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.data.classes import Classes

FILE = "classes.safetensors"


class Seen(NamedTuple):
    names: tuple[str, ...]
    counts: np.ndarray  # int[classes]: examples in each
    digests: np.ndarray  # uint64[examples], as the model saw them

    @staticmethod
    def of(classes: Classes) -> "Seen":
        return Seen(classes.names, classes.counts, classes.digests)

    @staticmethod
    def load(folder: Path) -> "Seen":
        arrays, details = storage.load(folder / FILE)
        return Seen(tuple(details["names"]), arrays["counts"], arrays["digests"])

    def save(self, folder: Path) -> None:
        storage.save(folder / FILE, {"counts": self.counts, "digests": self.digests}, names=self.names)

    def require_none_of(self, classes: Classes, where: str, new_classes: bool) -> None:
        """Refuse classes that share most of their examples, or unless they are declared new their name, with one."""
        copied, named = self._by_examples(classes), set() if new_classes else self._by_name(classes)
        if seen := sorted(copied | named):
            way_out = "" if copied else " If they are other classes with the same names, say so with --new-classes."
            raise InputError(f"The run has seen {len(seen)} of {where}, such as {seen[0]!r}, in training.{way_out}")

    def _by_examples(self, classes: Classes) -> set[str]:
        owner = dict(zip(self.digests.tolist(), np.repeat(self.names, self.counts).tolist(), strict=True))
        found = set()
        for name, digests in zip(classes.names, np.split(classes.digests, classes.starts[1:]), strict=False):
            distinct = set(digests.tolist())
            shared = Counter(owner[digest] for digest in distinct if digest in owner)
            if 2 * max(shared.values(), default=0) >= len(distinct):
                found.add(name)
        return found

    def _by_name(self, classes: Classes) -> set[str]:
        """A class "family/name" is also known as "name", unless another family has that name too."""
        lasts = Counter(name.rpartition("/")[2] for name in self.names)
        known = {*self.names, *(name for name, count in lasts.items() if count == 1)}
        return set(classes.names) & known
