"""Many outer steps in one compiled call, sampling included."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from metajax.core.errors import DivergenceError
from metajax.core.sources import as_pytree, draw, first_state, task_keys
from metajax.core.types import Learner, Metrics, Tasks, Tree
from metajax.training.devices import Devices, map_tasks, plan
from metajax.training.meta_grad import meta_grad

PREFETCHED_AT_ONCE = 64  # episodes
# By the first thing that is not finite, in this order.
CAUSES = (
    "The episodes contain NaN or infinity. Check the data.",
    "The loss is not finite. Most likely the inner loop diverges: lower its rate, or the outer rate. A label "
    "beyond the model's outputs does this too.",
    "The loss is finite but its gradient is not. Most likely a square root or a norm is differentiated at "
    "zero: add a small constant under the root (in optax, eps_root). Otherwise lower the inner rate.",
    "The updated parameters are not finite. Lower the outer rate, or clip the gradient.",
)


class Progress(NamedTuple):
    """All that the next step depends on."""

    step: Array
    params: Tree
    optimizer: Tree
    state: Tree
    carry: Tree
    sampler: Tree
    totals: Metrics  # sums of the metrics since they were last logged


class Stepper:
    """Step `n` draws episodes `n * tasks_per_step` onwards, so how steps are grouped changes nothing."""

    def __init__(
        self,
        learner: Learner,
        tasks: Tasks,
        optimizer: optax.GradientTransformation,
        tasks_per_step: int,
        key: Array,
        devices: Devices = None,
        micro_batch: int | None = None,
    ) -> None:
        self._learner, self._optimizer = learner, optax.with_extra_args_support(optimizer)
        self.layout = plan(tasks_per_step, None, devices).all_at_once()
        watched = tasks.watch(learner) if hasattr(tasks, "watch") else learner
        self._gradient = meta_grad(watched, devices=devices, micro_batch=micro_batch, per_task=True)
        self._source, self._key = self.layout.replicate((as_pytree(tasks), key))
        self._prefetched = 0  # episodes
        self._advance = jax.jit(self._steps, out_shardings=self.layout.everywhere)

    def start(self, key: Array, params: Tree = None) -> Progress:
        """The progress at step 0, from `params` if they are given."""
        progress = jax.jit(self._start, out_shardings=self.layout.everywhere)(self._source, key, params)
        # With the very arguments of a step, which then reuses this trace.
        _, _, aux = jax.jit(self._gradient_at).eval_shape(progress, self._source, self._key)
        return self.layout.replicate(progress._replace(totals=dict.fromkeys(_logged(aux.metrics), np.float32(0))))

    def advance(self, progress: Progress, until: int) -> tuple[Progress, DivergenceError | None]:
        """Step up to `until`, or stop before the first step that is not finite."""
        self._prefetch(int(progress.step), until)
        progress, finite = self._advance(progress, self._source, self._key, until)
        for ok, cause in zip(jax.device_get(finite), CAUSES, strict=True):
            if not ok:
                return progress, DivergenceError(f"Training stopped at step {int(progress.step) + 1}. {cause}")
        return progress, None

    def _prefetch(self, step: int, until: int) -> None:
        """Have the examples of these steps, and of as many after them, read from disk in the background."""
        pool = getattr(self._source, "pool", None)
        if not (pool and pool.on_disk) or jax.process_count() > 1:
            return
        self._prefetched = max(self._prefetched, step * self.layout.tasks)
        while self._prefetched < (2 * until - step) * self.layout.tasks:
            pool.x.prefetch(np.asarray(_rows_ahead(self._source, self._key, self._prefetched)))
            self._prefetched += PREFETCHED_AT_ONCE

    def _start(self, source: Any, key: Array, params: Tree) -> Progress:
        learner, sampler = self._learner, first_state(source)
        sample_key, init_key, carry_key = jax.random.split(key, 3)
        episode = draw(source, sample_key, sampler)
        params = learner.init(init_key, episode) if params is None else params
        init_state, init_carry = (getattr(learner, name, None) for name in ("init_state", "init_carry"))
        state = init_state and init_state(params, episode)
        carry = None
        if init_carry:
            episodes = self._episodes(source, sample_key, sampler, 0)
            keys = jax.random.split(carry_key, self.layout.tasks)
            carry = jax.vmap(init_carry, (None, 0, 0))(params, episodes, keys)
        progress = Progress(jnp.int32(0), params, self._optimizer.init(params), state, carry, sampler, {})
        return jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), progress)  # no weak types

    def _episodes(self, source: Any, key: Array, sampler: Tree, step: Any) -> Tree:
        def one(shared: Tree, index: Array) -> Tree:
            source, key, sampler = shared
            return draw(source, task_keys(key, index)[0], sampler)

        indices = step * self.layout.tasks + jnp.arange(self.layout.tasks)
        return map_tasks(one, (source, key, sampler), indices, self.layout)

    def _gradient_at(self, old: Progress, source: Any, key: Array) -> Tree:
        episodes = self._episodes(source, key, old.sampler, old.step)
        return episodes, *self._gradient(old.params, episodes, task_keys(key, old.step)[1], old.state, old.carry)

    def _step(self, old: Progress, source: Any, key: Array) -> tuple[Progress, Array]:
        episodes, grads, aux = self._gradient_at(old, source, key)
        metrics = {name: values.mean(dtype=jnp.float32) for name, values in _logged(aux.metrics).items()}
        updates, optimizer = self._optimizer.update(grads, old.optimizer, old.params, value=metrics["loss"])
        params = optax.apply_updates(old.params, updates)
        if frozen := getattr(self._learner, "frozen", None):
            flags = frozen(old.params, jax.tree.map(lambda a: a[0], episodes))
            params = jax.tree.map(lambda flag, was, now: was if flag else now, flags, old.params, params)
        sampler = None if old.sampler is None else source.update(old.sampler, episodes, aux.metrics)
        state = None if old.state is None else aux.state
        totals = optax.tree.add(old.totals, metrics)
        new = Progress(old.step + 1, params, optimizer, state, aux.carry, sampler, totals)

        outcome = jnp.stack([_finite(metrics["loss"]), _finite(grads), _finite((params, state))])
        # Padding may hold anything, so the data is only blamed when something else has gone wrong.
        finite = jnp.append(outcome.all() | _finite(episodes), outcome)
        return optax.tree.where(outcome.all(), new, old), finite

    def _steps(self, progress: Progress, source: Any, key: Array, until: int) -> tuple[Progress, Array]:
        return lax.while_loop(
            lambda loop: (loop[0].step < until) & loop[1].all(),
            lambda loop: self._step(loop[0], source, key),
            (progress, jnp.ones(len(CAUSES), bool)),
        )


@jax.jit
def _rows_ahead(source: Any, key: Array, first: int) -> Array:
    def rows(index: Array) -> Array:
        episode = replace(source, pool=source.pool.numbered()).sample(task_keys(key, index)[0])
        return jnp.concatenate([episode.support.x, episode.query.x])

    return jax.vmap(rows)(first + jnp.arange(PREFETCHED_AT_ONCE))


def _logged(metrics: Metrics) -> Metrics:
    """Whole numbers, such as a label, are for a task source that learns. Their mean says nothing."""
    return {name: values for name, values in metrics.items() if not jnp.issubdtype(values.dtype, jnp.integer)}


def _finite(tree: Tree) -> Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in floats], bool).all()
