"""Meta-Dataset's episodes (Triantafillou et al. 2020), whose ways and shots vary."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import require_at_least
from metajax.core.sources import STATIC, pytree
from metajax.core.types import Batch, Episode, Tree
from metajax.data.classes import Classes
from metajax.data.samplers.pool import Drawn, Families, Pool, PoolSource, require_examples
from metajax.data.samplers.sampling import fingerprints

MOST_FROM_A_CLASS = 100  # what one class adds to the support budget, at most


@pytree
@dataclass(frozen=True, eq=False)
class VariableEpisodes(PoolSource):
    """What `variable_episodes` returns."""

    min_ways: int = field(metadata=STATIC)
    max_ways: int = field(metadata=STATIC)
    max_support: int = field(metadata=STATIC)
    max_queries: int = field(metadata=STATIC)
    whole_families: bool = field(metadata=STATIC)

    def sample(self, key: Array, state: Tree = None) -> Episode:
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
            x = self.pool.examples(classes[labels], drawn.offsets[labels, places])
            return Batch(x, labels, order < real.sum(), ways=self.max_ways)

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
    return VariableEpisodes(pool, *fingerprints(classes, within), *bounds, whole_families)
