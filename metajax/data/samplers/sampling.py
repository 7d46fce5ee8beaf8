"""N-way K-shot episodes, drawn on the device."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import require_at_least
from metajax.core.sources import STATIC, Wrapper, pytree
from metajax.core.types import Batch, Episode, Tree
from metajax.data.classes import Classes
from metajax.data.samplers.pool import Drawn, Families, Pool, PoolSource, require_examples


@pytree
@dataclass(frozen=True, eq=False)
class ClassEpisodes(PoolSource):
    """What `episodes` returns."""

    ways: int = field(metadata=STATIC)
    shots: int = field(metadata=STATIC)
    queries: int = field(metadata=STATIC)

    def sample(self, key: Array, state: Tree = None) -> Episode:
        class_key, episode_key = jax.random.split(key)
        return self.of_classes(self.pool.choose(class_key, self.ways)[0], episode_key)

    def of_classes(self, classes: Array, key: Array) -> Episode:
        """An episode in which label `i` is the pool's class number `classes[i]`."""
        example_key, *order_keys = jax.random.split(key, 3)

        def batch(key: Array, drawn: Drawn, places: Array) -> Batch:
            order = jax.random.permutation(key, places)  # position must not reveal the label
            labels = order // drawn.offsets.shape[1]
            offsets, real = jax.tree.map(lambda a: a.ravel()[order], drawn)
            return Batch(self.pool.examples(classes[labels], offsets), labels, real, ways=self.ways)

        sides = self.pool.draw(example_key, classes, self.shots, self.shots, self.queries)
        places = jnp.arange(self.ways * self.shots), self.asked(jax.random.fold_in(key, 3))
        support, query = map(batch, order_keys, sides, places)
        return Episode(support, query, self.pool.class_ids(classes))

    def asked(self, key: Array) -> Array:
        """Which of the `[ways, queries]` examples that were drawn are queries, as flat indices."""
        return jnp.arange(self.ways * self.queries)


def episodes(
    classes: Classes, ways: int = 5, shots: int = 1, queries: int = 1, *, within: Families | None = None
) -> ClassEpisodes:
    """Episodes of `ways` classes, with `shots` support examples and `queries` other examples of each.

    Which class gets which label, and the order of the examples, are drawn afresh for each episode. If the
    examples have groups, episodes have masks, which hide what could not be drawn from separate groups.

    Args:
        within: lists of class names. Each episode stays within one, chosen uniformly. For Omniglot's
            within-alphabet protocol, pass `classes.families()`.
    """
    require_at_least(1, ways=ways, shots=shots, queries=queries)
    pool = Pool.of(classes, ways, within)
    require_examples(classes, shots, queries)
    return ClassEpisodes(pool, *fingerprints(classes, within), ways, shots, queries)


@pytree
@dataclass(frozen=True, eq=False)
class RegressionEpisodes(Wrapper):
    """What `regression_episodes` returns."""

    def transform(self, episode: Episode, key: Array) -> Episode:
        return Episode(*(Batch(x[:, :-1], x[:, -1:], mask) for x, _, mask in episode[:2]))


def regression_episodes(tasks: Classes, shots: int = 10, queries: int = 10) -> RegressionEpisodes:
    """Episodes within one task, where each class is a task and the last feature is the target."""
    return RegressionEpisodes(episodes(tasks, 1, shots, queries))


def fingerprints(classes: Classes, within: Families | None) -> tuple[str, str]:
    """A source's `fingerprint` and `origin`."""
    families = "" if within is None else f" within {len(within)} families"
    return classes.fingerprint + families, (classes.origin or classes.fingerprint) + families
