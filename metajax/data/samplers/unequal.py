"""Episodes whose queries are unequally shared among the classes (Veilleux et al. 2021)."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError, require_at_least
from metajax.core.sources import STATIC, pytree
from metajax.data.classes import Classes
from metajax.data.samplers.pool import Families, Pool, require_examples
from metajax.data.samplers.sampling import ClassEpisodes, fingerprints


@pytree
@dataclass(frozen=True, eq=False)
class UnequalEpisodes(ClassEpisodes):
    """What `unequal_episodes` returns. Its `queries` are all of an episode's, which one class may have to itself."""

    concentration: float = field(metadata=STATIC)
    absent: int = field(metadata=STATIC)

    def asked(self, key: Array) -> Array:
        share_key, absent_key = jax.random.split(key)
        present = self.ways - self.absent
        shares = jnp.full(present, 1 / present)
        if self.concentration < math.inf:
            shares = jax.random.dirichlet(share_key, jnp.full(present, self.concentration))
        # Round down, and give what is left to the largest remainders.
        counts, remainders = jnp.divmod(shares * self.queries, 1)
        counts += jnp.argsort(jnp.argsort(-remainders)) < self.queries - counts.sum()
        counts = jax.random.permutation(absent_key, jnp.pad(counts, (0, self.absent)))
        return jnp.flatnonzero(jnp.arange(self.queries) < counts[:, None], size=self.queries)


def unequal_episodes(
    classes: Classes,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    *,
    concentration: float = 2.0,
    absent: int = 0,
    within: Families | None = None,
) -> UnequalEpisodes:
    """Like `episodes`, but the classes' shares of the `ways * queries` queries are drawn from a Dirichlet.

    A transductive learner can profit from knowing that every class has as many queries. Here it cannot. One class
    may get them all, so each needs that many examples beside its shots.

    Args:
        concentration: of the Dirichlet. A lower one is more unequal, and `math.inf` gives equal shares.
        absent: how many of the classes, chosen at random, have support examples but no queries.
        within: as in `episodes`.
    """
    require_at_least(1, ways=ways, shots=shots, queries=queries)
    if not concentration > 0:
        raise InputError(f"concentration must be above 0, not {concentration}.")
    if not 0 <= absent < ways:
        raise InputError(f"Of {ways} ways, from 0 to {ways - 1} may be absent from the queries, not {absent}.")
    pool = Pool.of(classes, ways, within)
    try:
        require_examples(classes, shots, ways * queries)
    except InputError as error:
        raise InputError(f"{error} With unequal shares, one class may get all {ways} × {queries} queries.") from error
    return UnequalEpisodes(
        pool, *fingerprints(classes, within), ways, shots, ways * queries, float(concentration), absent
    )
