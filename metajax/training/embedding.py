"""Embedding each example of a split once, rather than in every episode that draws it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.sources import episode_shapes
from metajax.core.types import Learner, Tree
from metajax.training.devices import Devices, map_tasks, plan

BATCH = 32


def embedder(learner: Learner, source: Any, episodes: int, devices: Devices) -> Callable[[Tree, Tree], Any]:
    """`(params, state) -> the source with embeddings for examples`, or None where that is wrong or slower."""
    shortcut, pool = getattr(learner, "shortcut", None), getattr(source, "pool", None)
    if pool is None or not (shortcut and shortcut.holds_for(learner) and (embed := learner.embed)):
        return lambda params, state: None
    count = len(pool.x) * pool.rotations
    if count > episodes * sum(len(batch.y) for batch in episode_shapes(source)[:2]):
        return lambda params, state: None

    def one_batch(shared: Tree, numbers: Array) -> Array | None:
        params, state, pool = shared
        return embed(params, pool.turned(*jnp.divmod(numbers, pool.rotations)), state)

    @partial(jax.jit, out_shardings=plan(count, None, devices).everywhere)
    def embed_all(params: Tree, state: Tree, pool: Any) -> Array | None:
        numbers = jnp.minimum(jnp.arange(math.ceil(count / BATCH) * BATCH), count - 1).reshape(-1, BATCH)
        z = map_tasks(one_batch, (params, state, pool), numbers, plan(len(numbers), None, devices, micro_batch=1))
        return None if z is None else z.reshape(numbers.size, -1)[:count].reshape(len(pool.x), pool.rotations, -1)

    def embedded_source(params: Tree, state: Tree) -> Any:
        z = embed_all(params, state, pool)
        return None if z is None else replace(source, pool=replace(pool, x=z, embedded=True))

    return embedded_source
