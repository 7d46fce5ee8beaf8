"""Embedding each example of a split once, rather than in every episode that draws it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError
from metajax.core.learner import Learner
from metajax.core.metrics import OfBatch
from metajax.core.sources import Source, episode_shapes
from metajax.core.types import Tree
from metajax.data.samplers.pool import PoolSource
from metajax.methods.metric.metric_based import MetricLearner
from metajax.training.devices import Devices, map_tasks, plan

BATCH = 32
MOST_BYTES = 2**29  # of embeddings that `evaluate` holds by itself


def embedded_tasks(learner: Learner, params: Tree, tasks: Source, *, state: Tree = None) -> Source:
    """The same episodes, with a metric learner's embeddings as examples. `learner.head_alone()` takes them."""
    return embedder(learner, tasks, None)(params, state)


def worth_embedding(learner: Learner, params: Tree, source: Source, episodes: int) -> bool:
    """Whether scoring the head on embedded tasks gives the same answer as scoring the learner, and sooner."""
    plain = isinstance(learner, MetricLearner) and learner.is_plain
    if not (plain and isinstance(source, PoolSource)) or learner.test or isinstance(learner.score, OfBatch):
        return False
    assert isinstance(learner, MetricLearner)
    support, query, _ = episode_shapes(source)
    count = len(source.pool.x) * source.pool.rotations
    if count > episodes * (len(support.y) + len(query.y)) or not learner.embeds_alone(params, support.x):
        return False
    z, _ = jax.eval_shape(learner.embedding.apply, params["embedding"], support.x)
    return count * z.shape[1] * z.dtype.itemsize <= MOST_BYTES


def embedder(learner: Learner, source: Source, devices: Devices) -> Callable[[Tree, Tree], Source]:
    """`embedded_tasks` as a function of `(params, state)` that compiles once."""
    if not (isinstance(learner, MetricLearner) and isinstance(source, PoolSource)):
        raise InputError("Only a metric learner embeds tasks, and only those of data.episodes or variable_episodes.")
    pool = source.pool
    count = len(pool.x) * pool.rotations
    spread = plan(count, None, devices)

    def one_batch(shared: Tree, numbers: Array) -> Array:
        params, state, pool = shared
        return learner.embed(params, pool.turned(*jnp.divmod(numbers, pool.rotations)), state)

    @partial(jax.jit, out_shardings=spread.everywhere)
    def embed_all(params: Tree, state: Tree, pool: Any) -> Array:
        numbers = jnp.minimum(jnp.arange(math.ceil(count / BATCH) * BATCH), count - 1).reshape(-1, BATCH)
        z = map_tasks(
            one_batch, (params, state, pool), numbers, plan(len(numbers), None, spread.devices, micro_batch=1)
        )
        return z.reshape(numbers.size, -1)[:count].reshape(len(pool.x), pool.rotations, -1)

    def embedded(params: Tree, state: Tree) -> Source:
        return replace(source, pool=replace(pool, x=embed_all(*spread.replicate((params, state, pool))), embedded=True))

    return embedded
