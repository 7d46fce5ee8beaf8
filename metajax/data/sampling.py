"""N-way K-shot episodes, drawn on the device."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.data.classes import Classes
from metajax.errors import InputError, require_at_least
from metajax.types import Batch, Episode

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pool:
    """`Classes` on the device. Class number `c` is stored class `c // rotations`, turned `c % rotations` times."""

    x: Array
    starts: Array
    counts: Array
    ids: Array
    rotations: int = field(metadata=STATIC)

    @staticmethod
    def of(classes: Classes) -> "Pool":
        return Pool(
            *map(jnp.asarray, (classes.x, classes.starts, classes.counts, classes.ids)), classes.rotations
        )

    def examples(self, classes: Array, offsets: Array) -> Array:
        """Example number `offsets[i]` of class number `classes[i]`, for each `i`."""
        x = self.x[self.starts[classes // self.rotations] + offsets]
        if self.rotations > 1:
            turns = (classes % self.rotations)[:, None, None, None]
            x = jnp.where(turns & 1, jnp.rot90(x, 1, (1, 2)), x)
            x = jnp.where(turns & 2, jnp.rot90(x, 2, (1, 2)), x)
        return as_inputs(x)

    def class_ids(self, classes: Array) -> Array:
        return self.ids[classes // self.rotations] * self.rotations + classes % self.rotations


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ClassEpisodes:
    """What `episodes` returns."""

    pool: Pool
    ways: int = field(metadata=STATIC)
    shots: int = field(metadata=STATIC)
    queries: int = field(metadata=STATIC)
    fingerprint: str = field(metadata=STATIC)

    def sample(self, key: Array) -> Episode:
        class_key, episode_key = jax.random.split(key)
        classes = distinct(class_key, len(self.pool.counts) * self.pool.rotations, self.ways)
        return self.of_classes(classes, episode_key)

    def of_classes(self, classes: Array, key: Array) -> Episode:
        """An episode in which label `i` is the pool's class number `classes[i]`."""
        example_key, *order_keys = jax.random.split(key, 3)
        counts = self.pool.counts[classes // self.pool.rotations]
        offsets = distinct(example_key, counts, self.shots + self.queries)

        def batch(key: Array, offsets: Array) -> Batch:
            order = jax.random.permutation(key, offsets.size)  # position must not reveal the label
            labels = order // offsets.shape[1]
            return Batch(self.pool.examples(classes[labels], offsets.ravel()[order]), labels)

        support, query = map(batch, order_keys, jnp.split(offsets, [self.shots], axis=1))
        return Episode(support, query, self.pool.class_ids(classes))


def episodes(classes: Classes, ways: int = 5, shots: int = 1, queries: int = 1) -> ClassEpisodes:
    """Episodes of `ways` classes, with `shots` support examples and `queries` other examples of each.

    Which class gets which label, and the order of the examples, are drawn afresh for each episode.
    """
    require_at_least(1, ways=ways, shots=shots, queries=queries)
    if not isinstance(classes, Classes):
        raise InputError(
            "Episodes are drawn from one split, such as data.train, data.val, data.test or data.all."
        )
    if len(classes) < ways:
        raise InputError(f"{ways}-way episodes need {ways} classes, but this split has {len(classes)}.")
    require_examples(classes, shots + queries, f"{shots} shots and {queries} queries")
    return ClassEpisodes(Pool.of(classes), ways, shots, queries, classes.fingerprint)


def require_examples(classes: Classes, needed: int, purpose: str) -> None:
    """Refuse a class that is too small, rather than reuse its examples or drop it."""
    small = np.flatnonzero(classes.counts < needed)
    if small.size:
        smallest = classes.counts.argmin()
        raise InputError(
            f"Class {classes.names[smallest]!r} has {classes.counts[smallest]} examples, but {purpose} need "
            f"{needed}. {small.size} of {len(classes.names)} classes are too small."
        )


def distinct(key: Array, population: Any, count: int) -> Array:
    """`int[..., count]`: a uniform draw without replacement from each `range(population)`, in random order.

    It decodes a random Lehmer code, so unlike a shuffle its cost does not grow with the population.
    """
    places = jnp.arange(count)
    remaining = jnp.asarray(population)[..., None] - places
    code = jax.random.randint(key, remaining.shape, 0, remaining, jnp.int32)

    def skip_over(drawn: Array, place: Array) -> tuple[Array, None]:
        return drawn + ((places > place) & (drawn >= drawn[..., place, None])), None

    return lax.scan(skip_over, code, places[:-1], reverse=True)[0]


def as_inputs(x: Any) -> Any:
    """Pixels as floats from 0 to 1; anything else as it is."""
    return x.astype(np.float32) * np.float32(1 / 255) if x.dtype == np.uint8 else x
