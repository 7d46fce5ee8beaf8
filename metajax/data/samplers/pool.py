"""A split's examples on the device, and what every sampler does with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError
from metajax.core.sources import STATIC, Source, task_keys
from metajax.data import disk
from metajax.data.classes import Classes
from metajax.models.ops.conv import on_cpu

READ_AT_ONCE = 64  # episodes
Families = Sequence[Sequence[str]]  # lists of class names; an episode stays within one


class Drawn(NamedTuple):
    """Examples for one side of an episode: a row for each class."""

    offsets: Array  # int[ways, most]: within the class
    real: Array | None  # bool[ways, most]; None if all are


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pool:
    """Class number `c` is stored class `c // rotations`, after `c % rotations` quarter turns."""

    x: Any  # on the device, or `disk.OnDisk`
    starts: Array
    counts: Array
    ids: Array
    groups: Array | None
    families: Array | None  # int[families, largest]: class numbers, padded with -1
    rotations: int = field(metadata=STATIC)
    largest_class: int = field(metadata=STATIC)
    embedded: bool = field(default=False, metadata=STATIC)  # then `x` is [examples, rotations, width]

    @staticmethod
    def of(classes: Classes, ways: int, within: Families | None) -> "Pool":
        """Refuses a split, or families, that cannot fill `ways`."""
        if not isinstance(classes, Classes):
            raise InputError("Episodes come from one split: data.train, data.val, data.test or data.all.")
        if classes.is_text:
            raise InputError("Episodes hold no strings. Use backbone.tokenised(classes) or backbone.embedded(classes).")
        if len(classes) < ways:
            raise InputError(f"{ways}-way episodes need {ways} classes, but this split has {len(classes)}.")
        groups = None if classes.kept_apart is None else np.unique(classes.kept_apart, return_inverse=True)[1]
        families = None if within is None else _family_table(classes, within, ways)
        x = disk.take(classes.x)  # a static part of the tree, if it is on disk
        arrays = (x, classes.starts, classes.counts, classes.ids, groups, families)
        return Pool(*jax.tree.map(jnp.asarray, arrays), classes.rotations, int(classes.counts.max()))  # type: ignore[call-arg]

    @property
    def on_disk(self) -> bool:
        return isinstance(self.x, disk.OnDisk)

    def numbered(self) -> "Pool":
        """The same pool, with each example's row number in its place."""
        rows = jnp.broadcast_to(jnp.arange(len(self.x))[:, None], (len(self.x), self.rotations))
        return replace(self, x=rows, embedded=True)

    def choose(self, key: Array, ways: int) -> tuple[Array, Array]:
        """`ways` class numbers in random order, and how many there were to choose from."""
        if self.families is None:
            available = len(self.counts) * self.rotations
            return distinct(key, available, ways) % available, jnp.asarray(available)
        family_key, key = jax.random.split(key)
        family = jax.random.choice(family_key, self.families)
        size = (family >= 0).sum()
        return family[distinct(key, size, ways) % size], size

    def sizes(self, classes: Array) -> Array:
        return self.counts[classes // self.rotations]

    def class_ids(self, classes: Array) -> Array:
        return self.ids[classes // self.rotations] * self.rotations + classes % self.rotations

    def class_number(self, class_id: Array) -> Array:
        """The inverse of `class_ids`, for one class."""
        return jnp.argmax(self.ids == class_id // self.rotations) * self.rotations + class_id % self.rotations

    def draw(self, key: Array, classes: Array, shots: Any, most_shots: int, queries: int) -> tuple[Drawn, Drawn]:
        """Disjoint support and query examples. Of the support, only the first `shots` of a class are used."""
        shots = jnp.broadcast_to(shots, classes.shape)[:, None]
        if self.groups is not None:
            return self._draw_apart(self.groups, key, classes, shots, most_shots, queries)
        offsets = distinct(key, self.sizes(classes), most_shots + queries)
        query = jnp.take_along_axis(offsets, shots + jnp.arange(queries), 1)
        return Drawn(offsets[:, :most_shots], None), Drawn(query, None)

    def examples(self, classes: Array, offsets: Array) -> Array:
        """Example number `offsets[i]` of class number `classes[i]`, for each `i`."""
        return self.turned(self.starts[classes // self.rotations] + offsets, classes % self.rotations)

    def turned(self, rows: Array, turns: Array) -> Array:
        """Row `rows[i]` of `x`, after `turns[i]` quarter turns."""
        if self.embedded:
            return self.x[rows, turns]
        x = self.x.read(rows) if self.on_disk else self.x[rows]
        if self.rotations > 1:
            turns = turns[:, None, None, None]
            x = jnp.where(turns & 1, jnp.rot90(x, 1, (1, 2)), x)
            x = jnp.where(turns & 2, jnp.rot90(x, 2, (1, 2)), x)
        return as_inputs(x)

    def _draw_apart(
        self, groups: Array, key: Array, classes: Array, shots: Array, most_shots: int, queries: int
    ) -> tuple[Drawn, Drawn]:
        """One query of each class goes first, so that the support set cannot take all of its groups."""
        places = jnp.arange(max(self.largest_class, most_shots, queries))
        inside = places < self.sizes(classes)[:, None]
        group = groups[self.starts[classes // self.rotations, None] + places]
        query_draws, support_draws = jax.random.uniform(key, (2, *group.shape))

        def highest(draws: Array, allowed: Array, count: int) -> Drawn:
            best, offsets = lax.top_k(jnp.where(allowed, draws, -1), count)
            return Drawn(offsets, best >= 0)

        def outside(drawn: Drawn, used: Any) -> Array:
            taken = jnp.take_along_axis(group, drawn.offsets, 1)
            return inside & ~jnp.zeros(len(groups), bool).at[taken].max(drawn.real & used)[group]

        support = highest(support_draws, outside(highest(query_draws, inside, 1), shots > 0), most_shots)
        query = highest(query_draws, outside(support, jnp.arange(most_shots) < shots), queries)
        # Other classes' queries may have taken all the groups of this one, which then has nothing to learn from.
        return support, Drawn(query.offsets, jnp.logical_and(query.real, jnp.any(support.real, 1, keepdims=True)))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class PoolSource(Source):
    """A sampler that takes its examples from a pool, unchanged."""

    pool: Pool
    fingerprint: str = field(metadata=STATIC)
    origin: str = field(metadata=STATIC)

    def read_ahead(self, key: Array, tasks: range) -> None:
        if self.pool.on_disk:
            for first in tasks[::READ_AT_ONCE]:
                self.pool.x.prefetch(np.asarray(_rows_ahead(self, key, first)))


@jax.jit
def _rows_ahead(source: PoolSource, key: Array, first: int) -> Array:
    def rows(index: Array) -> Array:
        episode = replace(source, pool=source.pool.numbered()).sample(task_keys(key, index)[0])
        return jnp.concatenate([episode.support.x, episode.query.x])

    return jax.vmap(rows)(first + jnp.arange(READ_AT_ONCE))


def _family_table(classes: Classes, within: Families, ways: int) -> np.ndarray:
    turns, index = range(classes.rotations), {name: i for i, name in enumerate(classes.names)}
    if unknown := [name for family in within for name in family if name not in index]:
        raise InputError(f"within= names the class {unknown[0]!r}, which is not in this split.")
    rows = [[index[name] * len(turns) + turn for name in dict.fromkeys(family) for turn in turns] for family in within]
    if (smallest := min(map(len, rows), default=0)) < ways:
        raise InputError(f"{ways}-way episodes need {ways} classes in every family, but one has {smallest}.")
    return np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])


def require_examples(classes: Classes, shots: int, queries: int) -> None:
    """Refuse a class that is too small, rather than reuse its examples or drop it."""
    needed, purpose = shots + queries, f"{shots} shots and {queries} queries"
    small = np.flatnonzero(classes.counts < needed)
    if small.size:
        smallest = classes.counts.argmin()
        raise InputError(
            f"Class {classes.names[smallest]!r} has {classes.counts[smallest]} examples, but {purpose} need "
            f"{needed}. {small.size} of {len(classes.names)} classes are too small."
        )
    if classes.kept_apart is not None:
        for name, groups in zip(classes.names, np.split(classes.kept_apart, classes.starts[1:]), strict=True):
            if (apart := len(groups) - np.unique(groups, return_counts=True)[1].max()) < shots:
                raise InputError(
                    f"Class {name!r} has {apart} examples outside its largest group, but {shots} shots need "
                    "that many. No group, and no example with its copy, may be in both the support set and the queries."
                )


def distinct(key: Array, population: Any, count: int) -> Array:
    """`int[..., count]`: a uniform draw without replacement from each `range(population)`, in random order.

    It decodes a random Lehmer code, so unlike a shuffle its cost does not grow with the population.
    Entries beyond the population's size mean nothing.
    """
    places = jnp.arange(count)
    remaining = jnp.asarray(population)[..., None] - places
    code = jax.random.randint(key, remaining.shape, 0, remaining, jnp.int32)

    def skip_over(drawn: Array, place: Array) -> tuple[Array, None]:
        return drawn + ((places > place) & (drawn >= code[..., place, None])), None

    return lax.scan(skip_over, code, places[:-1], reverse=True, unroll=1 if on_cpu() else 64)[0]
