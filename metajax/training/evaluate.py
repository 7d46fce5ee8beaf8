"""A learner's score on new episodes."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core import batches, losses
from metajax.core.errors import DivergenceError, InputError, require_at_least
from metajax.core.sources import as_pytree, episode_shapes, task_keys
from metajax.core.types import Batch, Episode, Learner, Metrics, Tasks, Tree
from metajax.training.devices import Devices, map_tasks, plan
from metajax.training.embedding import embedder
from metajax.training.meta_grad import given

CHUNK = 100  # episodes per compiled call, which bounds memory and the wait for Ctrl-C


class Score(NamedTuple):
    """`metric` is "accuracy" (0 to 1), "mse" or the learner's own; `values` has it for each episode."""

    metric: str
    values: np.ndarray
    transductive: bool = False
    details: Mapping[str, np.ndarray] = {}  # the learner's other metrics, for each episode

    @property
    def mean(self) -> float:
        return float(self.values.mean(dtype=np.float64))

    @property
    def ci95(self) -> float:
        """Half the width of the 95% interval of the mean. It is 0 for a single episode."""
        count = len(self.values)
        return float(1.96 * self.values.std(ddof=min(1, count - 1), dtype=np.float64) / math.sqrt(count))

    @property
    def merit(self) -> float:
        """The mean, signed so that higher is better."""
        return self.mean if self.metric == "accuracy" else -self.mean

    def minus(self, other: "Score") -> "Score":
        """The difference in each episode. Its interval is the paired one, if both saw the same episodes."""
        if (self.metric, len(self.values)) != (other.metric, len(other.values)):
            raise InputError(f"Only scores of the same episodes can be paired, not {self} and {other}.")
        return Score(self.metric, self.values - other.values, self.transductive or other.transductive)

    def __str__(self) -> str:
        percent = self.metric == "accuracy"
        figures = f"{self.mean:.2%} ± {100 * self.ci95:.2f}" if percent else f"{self.mean:.3f} ± {self.ci95:.3f}"
        setting = "transductive" if self.transductive else "inductive"
        return f"{self.metric} {figures} ({len(self.values)} episodes, {setting})"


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
    """Adapt to each episode's support set and score its queries. Episode `i` depends on `key` and `i` alone."""
    key = jax.random.key(0) if key is None else key
    return evaluator(learner, tasks, episodes, key, devices, micro_batch)(params, state)


def evaluator(
    learner: Learner, tasks: Tasks, episodes: int, key: Array, devices: Devices = None, micro_batch: int | None = None
) -> Callable[[Tree, Tree], Score]:
    """`evaluate` as a function of `(params, state)` that compiles once."""
    require_at_least(1, episodes=episodes)
    listed = hasattr(tasks, "episode")
    episodes = min(episodes, len(tasks)) if listed else episodes  # type: ignore[arg-type]
    source, chunk = as_pytree(tasks), math.ceil(episodes / math.ceil(episodes / CHUNK))
    transductive, spread = getattr(learner, "transductive", False), plan(chunk, None, devices)

    def chunk_of(learner: Learner) -> Callable[..., Metrics]:
        def one_episode(shared: Tree, index: Array) -> Metrics:
            params, state, source, key = shared
            sample_key, adapt_key = task_keys(key, index)
            episode = source.episode(index) if listed else source.sample(sample_key)
            return score_episode(learner, params, episode, adapt_key, state)

        @partial(jax.jit, out_shardings=spread.everywhere)
        def run_chunk(params: Tree, state: Tree, source: Any, key: Array, first: int) -> Metrics:
            layout = plan(chunk, (params, episode_shapes(source)), devices, micro_batch)
            return map_tasks(one_episode, (params, state, source, key), first + jnp.arange(chunk), layout)

        return run_chunk

    embed_once = embedder(learner, source, episodes, devices)
    shortcut: Any = getattr(learner, "shortcut", None)
    on_examples, on_embeddings = chunk_of(learner), chunk_of(shortcut and shortcut.learner)

    def score(params: Tree, state: Tree = None) -> Score:
        if state is None and getattr(learner, "adapts_with_state", False):
            raise InputError("This learner adapts with state that it gathered in training: pass state=run.state.")
        replicate = spread.replicate
        params, state = replicate((params, state))
        if embedded := embed_once(params, state):
            run_chunk, arguments = on_embeddings, replicate((shortcut.params(params), None, embedded, key))
        else:
            run_chunk, arguments = on_examples, replicate((params, state, source, key))
        results = [jax.device_get(run_chunk(*arguments, first)) for first in range(0, episodes, chunk)]
        details = jax.tree.map(lambda *chunks: np.concatenate(chunks)[:episodes], *results)
        metric = "accuracy" if "accuracy" in details else next(iter(details))
        values = details.pop(metric)
        if failed := np.count_nonzero(~np.isfinite(values)):
            raise DivergenceError(
                f"The predictions were not finite in {failed} of {episodes} episodes. Most likely the inner "
                "loop diverges: lower its rate or its steps, and check the data for NaN."
            )
        return Score(metric, values, transductive, details)

    return score


def predictor(learner: Learner, params: Tree, state: Tree) -> tuple[Callable[[Batch], Tree], Callable[..., Array]]:
    """A trained learner's `adapt(support)` and `predict(adapted, x)`, compiled."""

    @jax.jit
    def adapt(params: Tree, state: Tree, support: Batch) -> Tree:
        return learner.adapt(params, support, jax.random.key(0), **given(state=state))

    return partial(adapt, params, state), jax.jit(learner.predict)


def score_episode(learner: Learner, params: Tree, episode: Episode, key: Array, state: Tree = None) -> Metrics:
    if test := getattr(learner, "test", None):
        return test(params, episode, key, **given(state=state))
    support, query, classes = batches.checked_episode(episode)
    adapted = learner.adapt(params, support, key, **given(state=state))
    mask = query.mask if getattr(learner, "transductive", False) else None
    outputs = learner.predict(adapted, query.x, **given(mask=mask))
    if classes is not None and len(classes) > outputs.shape[-1] and losses.classifies(outputs, query.y):
        raise InputError(f"The episodes have {len(classes)} ways, but the learner has {outputs.shape[-1]} outputs.")
    return (getattr(learner, "score", None) or losses.score)(outputs, query)
