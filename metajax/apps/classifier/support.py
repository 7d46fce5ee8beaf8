"""Labelled vectors, and the groups of them that are left out in turn to judge a head."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MOST_ASKED, MOST_ASKED_OF_A_GROUP = 1_000, 50


class Fold(NamedTuple):
    rows: np.ndarray  # a group, which is left out
    asked: np.ndarray  # those of its rows that are then classified


class Support(NamedTuple):
    x: np.ndarray  # float64[n, width]
    y: np.ndarray  # int[n], with every class from 0 up
    folds: list[Fold]

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.y)

    @property
    def asked(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(fold.asked for fold in self.folds)])

    def centres(self) -> np.ndarray:
        return self._sums(np.arange(len(self.y))) / self.counts[:, None]

    def each_fold(self) -> Iterator[tuple[Fold, np.ndarray, np.ndarray]]:
        """With the centre and the size of each class, once the fold's rows are left out."""
        counts, sums = self.counts, self._sums(np.arange(len(self.y)))
        for fold in self.folds:
            left = counts - np.bincount(self.y[fold.rows], minlength=len(counts))
            yield fold, (sums - self._sums(fold.rows)) / np.maximum(left, 1)[:, None], left

    def present(self) -> np.ndarray:
        """`bool[asked, classes]`: those that still have an example when the row's group is left out."""
        counts = self.counts
        left = [counts > np.bincount(self.y[fold.rows], minlength=len(counts)) for fold in self.folds]
        return np.reshape(left, (-1, len(counts))).repeat([len(fold.asked) for fold in self.folds], 0).astype(bool)

    def _sums(self, rows: np.ndarray) -> np.ndarray:
        sums = np.zeros((self.y.max() + 1, self.x.shape[1]))
        np.add.at(sums, self.y[rows], self.x[rows])
        return sums


class Linear(NamedTuple):
    """Several heads whose logits are `x @ weights + bias`."""

    weights: np.ndarray  # [heads, width, classes]
    bias: np.ndarray  # [heads, classes]
    held_out: np.ndarray  # [heads, asked, classes]: the logits of each asked row, had its group not been fitted


def folds_of(y: np.ndarray, groups: np.ndarray, most: int = MOST_ASKED) -> list[Fold]:
    """Up to `most` rows are asked, evenly spread over those whose class has another group."""
    pairs = np.unique(np.stack([y, groups], 1), axis=0)
    asked = np.flatnonzero(np.bincount(pairs[:, 0])[y] > 1)
    asked = _spread(asked, most)
    return [
        Fold(np.flatnonzero(groups == group), _spread(asked[groups[asked] == group], MOST_ASKED_OF_A_GROUP))
        for group in np.unique(groups[asked])
    ]


def dealt(support: Support, count: int) -> list[list[Fold]]:
    """The folds in `count` hands, over which each class's are spread."""
    in_turn = sorted(support.folds, key=lambda fold: support.y[fold.asked[0]])
    return [in_turn[hand::count] for hand in range(count)]


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most, dtype=int)]
