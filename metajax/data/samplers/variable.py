"""Meta-Dataset's episodes (Triantafillou et al. 2020), whose ways and shots vary, and mixtures of sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Batch, Episode
from metajax.data.classes import Classes
from metajax.data.samplers.pool import STATIC, Drawn, Families, Pool, require_examples
from metajax.data.samplers.sampling import fingerprint

MOST_FROM_A_CLASS = 100  # what one class adds to the support budget, at most


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class VariableEpisodes:
    """What `variable_episodes` returns."""

    pool: Pool
    min_ways: int = field(metadata=STATIC)
    max_ways: int = field(metadata=STATIC)
    max_support: int = field(metadata=STATIC)
    max_queries: int = field(metadata=STATIC)
    whole_families: bool = field(metadata=STATIC)
    fingerprint: str = field(metadata=STATIC)

    def sample(self, key: Array) -> Episode:
        class_key, ways_key, shots_key, example_key, *order_keys = jax.random.split(key, 6)
        classes, available = self.pool.choose(class_key, self.max_ways)
        most = jnp.minimum(available, self.max_ways)
        ways = most if self.whole_families else jax.random.randint(ways_key, (), self.min_ways, most + 1)
        present = jnp.arange(self.max_ways) < ways
        shots, queries = self._sizes(shots_key, self.pool.sizes(classes), present)

        def batch(key: Array, drawn: Drawn, counts: Array, rows: int) -> Batch:
            real = jnp.arange(drawn.offsets.shape[1]) < counts[:, None]
            real = real if drawn.real is None else real & drawn.real
            order = jax.random.permutation(key, rows)
            labels, places = (index[order] for index in jnp.nonzero(real, size=rows))
            return Batch(self.pool.examples(classes[labels], drawn.offsets[labels, places]), labels, order < real.sum())

        most_shots = min(self.max_support, self.pool.largest_class)
        sides = self.pool.draw(example_key, classes, shots, most_shots, self.max_queries)
        rows = (self.max_support, self.max_ways * self.max_queries)
        support, query = map(batch, order_keys, sides, (shots, queries * present), rows)
        return Episode(support, query, jnp.where(present, self.pool.class_ids(classes), -1))

    def _sizes(self, key: Array, counts: Array, present: Array) -> tuple[Array, Array]:
        """The shots of each class, and the queries that all have."""
        budget_key, share_key = jax.random.split(key)
        queries = jnp.min(counts // 2, where=present, initial=self.max_queries)
        spare = counts - queries
        offered = jnp.floor(jax.random.uniform(budget_key) * jnp.minimum(spare, MOST_FROM_A_CLASS) + 1)
        budget = jnp.minimum(offered.sum(where=present), self.max_support)
        share = counts * jnp.exp(jax.random.uniform(share_key, counts.shape, minval=-math.log(2), maxval=math.log(2)))
        wanted = jnp.floor(share / share.sum(where=present) * (budget - present.sum())).astype(int) + 1
        return jnp.minimum(wanted, spare) * present, queries


def variable_episodes(
    classes: Classes,
    min_ways: int = 5,
    max_ways: int = 50,
    max_support: int = 500,
    max_queries: int = 10,
    *,
    within: Families | None = None,
    whole_families: bool = False,
) -> VariableEpisodes:
    """Episodes with varying ways and unbalanced shots. The default bounds are Meta-Dataset's.

    All are padded to the bounds, so nothing recompiles. Absent classes have the id −1.

    Args:
        max_queries: for each class.
        within: as in `episodes`.
        whole_families: take all the classes of a family, up to `max_ways`, as for ImageNet's hierarchy.
    """
    require_at_least(1, min_ways=min_ways, max_queries=max_queries)
    require_at_least(min_ways, max_ways=max_ways)
    require_at_least(max_ways, max_support=max_support)
    pool = Pool.of(classes, min_ways, within)
    require_examples(classes, shots=1, queries=1)
    bounds = (min_ways, max_ways, max_support, max_queries)
    return VariableEpisodes(pool, *bounds, whole_families, fingerprint(classes, within))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mixture:
    """What `mixture` returns."""

    sources: tuple[Any, ...]

    @property
    def fingerprint(self) -> list[Any]:
        return [getattr(source, "fingerprint", None) for source in self.sources]

    def sample(self, key: Array) -> Episode:
        source_key, key = jax.random.split(key)
        count = len(self.sources)
        chosen = jax.random.randint(source_key, (), 0, count)
        episode = lax.switch(chosen, [partial(source.sample) for source in self.sources], key)
        if episode.classes is None:
            return episode
        return episode._replace(classes=jnp.where(episode.classes < 0, -1, episode.classes * count + chosen))


def mixture(sources: Sequence[Any]) -> Mixture:
    """Each episode comes from one source, chosen uniformly. A class's id modulo their number tells which."""
    shapes = [jax.eval_shape(lambda s: s.sample(jax.random.key(0)), source) for source in sources]
    if len(set(map(str, shapes))) != 1:
        found = [jax.tree.map(lambda a: a.shape, episode.support) for episode in shapes]
        raise InputError(f"A mixture needs sources whose episodes have one shape, but their supports are {found}.")
    return Mixture(tuple(sources))
