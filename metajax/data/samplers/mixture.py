"""Episodes from several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.errors import InputError
from metajax.core.sources import Source, Tasks, as_source, episode_shapes, pytree
from metajax.core.types import Episode, Tree


@pytree
@dataclass(frozen=True, eq=False)
class Mixture(Source):
    """What `mixture` returns."""

    sources: tuple[Source, ...]

    fingerprint = property(lambda self: [source.fingerprint for source in self.sources])

    def sample(self, key: Array, state: Tree = None) -> Tree:
        source_key, key = jax.random.split(key)
        count = len(self.sources)
        chosen = jax.random.randint(source_key, (), 0, count)
        episode = lax.switch(chosen, [partial(source.sample) for source in self.sources], key)
        if not isinstance(episode, Episode) or episode.classes is None:
            return episode
        return episode._replace(classes=jnp.where(episode.classes < 0, -1, episode.classes * count + chosen))


def mixture(sources: Sequence[Tasks]) -> Mixture:
    """Each episode comes from one source, chosen uniformly. A class's id modulo their number tells which."""
    parts = tuple(map(as_source, sources))
    if any(part.stream for part in parts):
        raise InputError("A mixture draws on the device. Mix iterables in Python, or stack each in data.Listed.")
    if any(part.init_state() is not None for part in parts):
        raise InputError(
            "A source that learns, such as hard tasks, must see whole steps of its own, so it cannot be mixed."
        )
    shapes = [episode_shapes(part) for part in parts]
    if len(set(map(str, shapes))) != 1:
        found = [jax.tree.map(lambda a: a.shape, episode) for episode in shapes]
        raise InputError(f"A mixture needs sources whose episodes have one shape, but theirs are {found}.")
    return Mixture(parts)
