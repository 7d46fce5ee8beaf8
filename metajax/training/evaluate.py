"""A learner's score on new episodes."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core import batches, losses
from metajax.core.errors import DivergenceError, InputError, checking, require_at_least
from metajax.core.learner import Learner, as_learner, given
from metajax.core.sources import Source, Tasks, as_source, episode_shapes, stacked, task_keys
from metajax.core.types import Batch, Episode, Metrics, Tree
from metajax.training.devices import Devices, map_tasks, plan
from metajax.training.embedding import embedder, worth_embedding
from metajax.training.score import Drawn, Score

CHUNK = 100  # episodes per compiled call, which bounds memory and the wait for Ctrl-C


def evaluate(
    learner: Learner,
    params: Tree,
    tasks: Tasks,
    episodes: int = 1_000,
    key: Array | None = None,
    *,
    state: Tree = None,
    devices: Devices = None,
    micro_batch: int | None = None,
) -> Score:
    """Adapt to each episode's support set and score its queries. Episode `i` depends on `key` and `i` alone.

    `tasks` may be any iterable of episodes, of which the first `episodes` are scored, or all if there are fewer.
    """
    key = jax.random.key(0) if key is None else key
    return Evaluator(learner, tasks, episodes, key, devices, micro_batch)(params, state)


class Evaluator:
    """`evaluate` as a function of `(params, state)` that compiles once."""

    def __init__(
        self,
        learner: Learner,
        tasks: Tasks,
        episodes: int,
        key: Array,
        devices: Devices = None,
        micro_batch: int | None = None,
    ) -> None:
        require_at_least(1, episodes=episodes)
        self._learner, self._source, self._key = as_learner(learner), as_source(tasks), key
        if self._learner.test is None:
            self._learner.require("Scoring, unless there is a test,", "adapt", "predict")
        self._episodes = min(episodes, self._source.count or episodes)
        self._chunk = math.ceil(self._episodes / math.ceil(self._episodes / CHUNK))
        self._micro_batch, self._spread = micro_batch, plan(self._chunk, None, devices)
        self._held: list[tuple[int, Tree]] | None = None
        self._on_examples = self._compiled(self._learner)

    def held(self, like: "Evaluator | None" = None) -> "Evaluator":
        """Keep an iterable's episodes, or those that `like` has kept, so that every call scores the same ones."""
        self._held = list((like or self)._chunks())
        return self

    def require_direction(self, params: Tree, state: Tree) -> None:
        """Refuse a score by which no checkpoint could be chosen, before any training."""
        _, fed = next(self._chunks())
        run_chunk, arguments = self._on_examples, self._spread.replicate((params, state, self._source, self._key))
        metric = self._learner.score
        if metric.higher_is_better is None or self._learner.test:
            metric = metric.among(run_chunk.eval_shape(*arguments, 0, fed)[0])
        if metric.higher_is_better is None:
            raise InputError(
                f"Validation must know whether a higher {metric.name} is better. Give the learner "
                f"score=metajax.Metric({metric.name!r}, measure, higher_is_better=...)."
            )

    def __call__(self, params: Tree, state: Tree = None, key: Array | None = None) -> Score:
        params, state = self._spread.replicate((params, state))
        key = self._key if key is None else key
        run_chunk, source = self._on_examples, self._source
        if worth_embedding(self._learner, params, source, self._episodes):
            run_chunk, source, state = self._on_embeddings, self._embed(params, state), None
        arguments, results, first = self._spread.replicate((params, state, source, key)), [], 0
        for count, fed in self._chunks():
            result = jax.device_get(run_chunk(*arguments, first, self._spread.replicate(fed)))
            results.append(jax.tree.map(lambda a: a[:count], result))  # noqa: B023 (called at once)
            first += count
        details, signatures = jax.tree.map(lambda *chunks: np.concatenate(chunks), *results)
        metric = self._learner.score.among(details)
        values = details.pop(metric.name)
        with checking(f"The figure {metric.name} must be one number for each episode."):
            chex.assert_rank(values, 1)
        if failed := np.count_nonzero(~np.isfinite(values)):
            raise DivergenceError(
                f"The {metric.name} was not finite in {failed} of {len(values)} episodes. Most likely the inner loop "
                "diverges: lower its rate or its steps. Also check the data for NaN, and for labels beyond the "
                "model's outputs, which need a mask."
            )
        return Score(str(metric.name), values, metric.transductive, details, metric, Drawn(_origin(source), signatures))

    @cached_property
    def _on_embeddings(self) -> Any:
        return self._compiled(self._learner.head_alone())  # type: ignore[attr-defined]

    @cached_property
    def _embed(self) -> Callable[[Tree, Tree], Source]:
        return embedder(self._learner, self._source, self._spread.devices)

    def _chunks(self) -> Iterator[tuple[int, Tree]]:
        """How many episodes each compiled call scores, and those episodes if an iterable gives them."""
        if self._held is not None:
            yield from self._held
        elif self._source.stream is None:
            for first in range(0, self._episodes, self._chunk):
                yield min(self._chunk, self._episodes - first), None
        else:
            episodes, size = itertools.islice(self._source.stream.read(), self._episodes), 0
            while chunk := list(itertools.islice(episodes, self._chunk)):
                size = size or len(chunk)
                yield len(chunk), stacked(chunk + chunk[:1] * (size - len(chunk)))

    def _compiled(self, learner: Learner) -> Any:
        learner = learner._replace(score=self._learner.score)

        def one_episode(shared: Tree, task: Tree) -> tuple[Metrics, Array]:
            (params, state, source, key), (index, fed) = shared, task
            sample_key, adapt_key = task_keys(key, index)
            episode = source.episode(index, sample_key) if fed is None else source.finish(fed, sample_key)
            return score_episode(learner, params, episode, adapt_key, state), _signature(episode, source)

        @partial(jax.jit, out_shardings=self._spread.everywhere)
        def run_chunk(params: Tree, state: Tree, source: Source, key: Array, first: int, fed: Tree) -> Tree:
            size = self._chunk if fed is None else len(jax.tree.leaves(fed)[0])
            layout = plan(size, (params, episode_shapes(source)), self._spread.devices, self._micro_batch)
            return map_tasks(one_episode, (params, state, source, key), (first + jnp.arange(size), fed), layout)

        return run_chunk


def predictor(learner: Learner, params: Tree, state: Tree) -> tuple[Callable[[Batch], Tree], Callable[..., Array]]:
    """A trained learner's `adapt(support)` and `predict(adapted, x)`, compiled."""

    @jax.jit
    def adapt(params: Tree, state: Tree, support: Batch) -> Tree:
        return learner.adapt(params, support, jax.random.key(0), **given(state=state))

    return partial(adapt, params, state), jax.jit(learner.predict)


def score_episode(learner: Learner, params: Tree, episode: Episode, key: Array, state: Tree = None) -> Metrics:
    if learner.test:
        return learner.test(params, episode, key, **given(state=state))
    support, query, _ = batches.checked_episode(episode)
    adapted = learner.adapt(params, support, key, **given(state=state))
    mask = batches.row_mask(query) if learner.transductive else None
    outputs = learner.predict(adapted, query.x, **given(mask=mask))
    if query.ways and losses.classifies(outputs, query.y, ways=query.ways) and query.ways > outputs.shape[-1]:
        raise InputError(f"The episodes have {query.ways} ways, but the learner has {outputs.shape[-1]} outputs.")
    return learner.score(outputs, query)


def _origin(source: Source) -> Any:
    return source.origin or source.fingerprint


def _signature(episode: Tree, source: Source) -> Array:
    """A weighted sum of an episode. Where the data is known, it leaves out the inputs, which may be embeddings."""
    if _origin(source) and isinstance(episode, Episode):
        episode = episode.support[1:], episode.query[1:], episode.classes
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(episode)]
    leaves = [jax.random.key_data(a) if jnp.issubdtype(a.dtype, jax.dtypes.prng_key) else a for a in leaves]
    numbers = jnp.concatenate([jnp.zeros(0), *(a.ravel().astype(float) for a in leaves)])
    numbers = jnp.where(jnp.isfinite(numbers), numbers, 0)
    return (numbers * (1 + jnp.arange(len(numbers)) % 97 / 97)).sum()
