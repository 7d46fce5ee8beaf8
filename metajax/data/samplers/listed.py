"""Episodes that are given rather than drawn."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.batches import leading_size, size
from metajax.core.errors import InputError
from metajax.core.sources import Source, Stream, pytree, stacked
from metajax.core.types import Batch, Episode, Tree


@pytree
@dataclass(frozen=True, eq=False)
class Listed(Source):
    """A list of episodes, or them stacked on a leading axis. `evaluate` scores each once; `train` draws from them."""

    episodes: Tree

    def __post_init__(self) -> None:
        if type(self.episodes) is list:
            object.__setattr__(self, "episodes", stacked(list(Stream(self.episodes).read())))

    count = property(lambda self: leading_size(self.episodes, "Listed episodes are stacked along a leading axis."))

    def __len__(self) -> int:
        return self.count

    def episode(self, index: Array | int, key: Array | None = None) -> Tree:
        return jax.tree.map(lambda a: jnp.asarray(a)[index], self.episodes)

    def sample(self, key: Array, state: Tree = None) -> Tree:
        return self.episode(jax.random.randint(key, (), 0, self.count))


def padded(episode: Episode, support: int, queries: int) -> Episode:
    """An episode of NumPy arrays, filled up to that many rows. Episodes of different sizes can then be stacked."""

    def filled_up(batch: Batch, rows: int) -> Batch:
        if (spare := rows - size(batch)) < 0:
            raise InputError(f"A batch of {size(batch)} examples cannot be padded to {rows}.")
        batch = batch._replace(mask=np.ones(size(batch), bool)) if batch.mask is None else batch
        return jax.tree.map(lambda a: np.pad(a, [(0, spare)] + [(0, 0)] * (np.ndim(a) - 1)), batch)

    return episode._replace(support=filled_up(episode.support, support), query=filled_up(episode.query, queries))
