"""Hard-task meta-batches (Sun et al. 2019): episodes made of the classes that a learner has just failed at."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.batches import real_rows
from metajax.core.errors import InputError, require_at_least
from metajax.core.learner import Learner, given
from metajax.core.sources import STATIC, Source, pytree
from metajax.core.types import Aux, Episode, Metrics, Tree
from metajax.data.samplers.sampling import ClassEpisodes


@pytree
@dataclass(frozen=True, eq=False)
class HardTasks(Source):
    """What `hard_tasks` returns. Its state holds the step, and a ring of the latest failures."""

    tasks: ClassEpisodes
    ordinary_steps: int = field(metadata=STATIC)
    hard_steps: int = field(metadata=STATIC)
    memory: int = field(metadata=STATIC)
    same_examples: bool = field(metadata=STATIC)

    watched = ("worst_label",)

    @property
    def origin(self) -> str:  # type: ignore[override]
        return self.tasks.origin

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return f"{self.tasks.fingerprint} hard {self.ordinary_steps, self.hard_steps, self.memory, self.same_examples}"

    def init_state(self) -> Tree:
        one = jax.eval_shape(lambda tasks: _of_label(tasks.sample(jax.random.key(0)), 0, tasks), self.tasks)
        failures = {"class": jnp.full(self.memory, -1)}
        if self.same_examples:
            failures["examples"] = jax.tree.map(lambda a: jnp.zeros((self.memory, *a.shape), a.dtype), one)
        return {"step": jnp.int32(0), "failures": failures}

    def sample(self, key: Array, state: Tree = None) -> Episode:
        """An ordinary episode, but in a hard step. Classes that have not failed fill any ways that are left."""
        if state is None:
            return self.tasks.sample(key)
        class_key, episode_key = jax.random.split(key)
        pool, failed = self.tasks.pool, state["failures"]["class"]
        candidates = jnp.concatenate([failed, pool.choose(class_key, self.tasks.ways)[0]])
        priority_key, order_key = jax.random.split(jax.random.fold_in(class_key, 1))
        priority = jax.random.uniform(priority_key, candidates.shape).at[: self.memory].add(1)
        outdone = (candidates[:, None] == candidates) & (priority[:, None] < priority)  # a class is drawn only once
        slots = jax.lax.top_k(jnp.where(outdone.any(1) | (candidates < 0), -1, priority), self.tasks.ways)[1]
        hard = self._is_hard(state)
        slots = jnp.where(hard, jax.random.permutation(order_key, slots), self.memory + jnp.arange(len(slots)))
        episode = self.tasks.of_classes(candidates[slots], episode_key)
        if not self.same_examples:
            return episode

        def recalled(batch: Tree, stored: Array) -> Tree:
            slot, rank = slots[batch.y], jnp.tril(batch.y[:, None] == batch.y, -1).sum(1)
            return batch._replace(x=jax.vmap(jnp.where)(slot < self.memory, stored[slot, rank], batch.x))

        support, query = map(recalled, episode[:2], state["failures"]["examples"])
        return Episode(support, query, episode.classes)

    def episode(self, index: Array | int, key: Array) -> Episode:
        return self.tasks.sample(key)

    def watch(self, learner: Learner) -> Learner:
        """The learner, also reporting the label whose queries it gets wrong most often."""

        def loss(params: Tree, episode: Episode, key: Array, **extras: Tree) -> tuple[Array, Aux]:
            value, aux = learner.loss(params, episode, key, **extras)
            state = {name: extras[name] for name in extras.keys() & {"state"}}
            adapted = learner.adapt(jax.lax.stop_gradient(params), episode.support, key, **state)
            query = episode.query
            logits = learner.predict(adapted, query.x, **given(mask=query.mask if learner.transductive else None))
            members = jax.nn.one_hot(query.y, self.tasks.ways) * real_rows(query)[:, None]
            accuracy = (logits.argmax(1) == query.y) @ members / jnp.maximum(members.sum(0), 1)
            return value, aux._replace(metrics={**aux.metrics, "worst_label": accuracy.argmin()})

        return learner._replace(loss=loss)

    def update(self, state: Tree, episodes: Episode, metrics: Metrics) -> Tree:
        """Note the worst class of each ordinary episode."""

        def failure(episode: Episode, label: Array) -> Tree:
            found = {"class": self.tasks.pool.class_number(episode.classes[label])}
            return {**found, "examples": _of_label(episode, label, self.tasks)} if self.same_examples else found

        def push(ring: Array, new: Array) -> Array:
            return jnp.where(self._is_hard(state), ring, jnp.concatenate([new, ring])[: self.memory])

        failures = jax.tree.map(push, state["failures"], jax.vmap(failure)(episodes, metrics["worst_label"]))
        return {"step": state["step"] + 1, "failures": failures}

    def _is_hard(self, state: Tree) -> Array:
        return state["step"] % (self.ordinary_steps + self.hard_steps) >= self.ordinary_steps


def hard_tasks(
    tasks: ClassEpisodes, ordinary_steps: int = 10, hard_steps: int = 5, memory: int = 20, same_examples: bool = False
) -> HardTasks:
    """After every `ordinary_steps`, `hard_steps` of episodes drawn from the last `memory` worst classes.

    Args:
        tasks: from `episodes`.
        same_examples: show a class with the very examples on which it failed, rather than fresh ones.
    """
    require_at_least(1, ordinary_steps=ordinary_steps, hard_steps=hard_steps, memory=memory)
    if type(tasks) is not ClassEpisodes or tasks.pool.families is not None:
        raise InputError("Hard tasks are drawn from data.episodes(...) without within=, since they mix any classes.")
    if same_examples and tasks.pool.groups is not None:
        raise InputError("Examples from different episodes could share a group. Use same_examples=False.")
    return HardTasks(tasks, ordinary_steps, hard_steps, memory, same_examples)


def _of_label(episode: Episode, label: Array | int, tasks: ClassEpisodes) -> tuple[Array, ...]:
    """The support examples and the queries of one class."""
    sides = zip(episode[:2], (tasks.shots, tasks.queries), strict=True)
    return tuple(batch.x[jnp.flatnonzero(batch.y == label, size=count)] for batch, count in sides)
