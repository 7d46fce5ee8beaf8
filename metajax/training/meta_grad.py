"""The mean meta-gradient over many tasks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.batches import as_column
from metajax.core.errors import InputError
from metajax.core.types import Aux, Learner, Tree
from metajax.training.devices import Devices, plan, reduce_tasks, vmap_tasks


def meta_grad(
    learner: Learner, *, devices: Devices = None, micro_batch: int | None = None, per_task: bool = False
) -> Callable[..., tuple[Tree, Aux]]:
    """Make `(params, episodes, key, state=None, carry=None) -> (grads, aux)` over a leading task axis.

    Task `i` gets `jax.random.fold_in(key, i)`, so the answer is the same however the tasks are spread.
    `aux.metrics` includes the `loss`, and `aux.state` is the mean of the tasks' states.

    Args:
        learner: anything with a learner's `loss`.
        devices: how many to use, or which. The default is all.
        micro_batch: how many tasks a device runs at once. The default is the fastest for the backend.
        per_task: keep the task axis of `aux.metrics`.
    """

    @jax.jit
    def mean_gradient(
        params: Tree, episodes: Tree, key: Array, state: Tree = None, carry: Tree = None
    ) -> tuple[Tree, Aux]:
        count = _task_count(episodes)
        layout = plan(count, (params, jax.tree.map(lambda a: a[0], episodes)), devices, micro_batch)

        def micro_batch_gradient(shared: Tree, tasks: Tree, indices: Array) -> tuple[Tree, Tree]:
            params, key, state = shared

            def task_loss(params: Tree, episode: Tree, carry: Tree, index: Array) -> tuple[Array, Aux]:
                extras = given(state=state, carry=carry)
                return learner.loss(params, episode, jax.random.fold_in(key, index), **extras)

            def share_of_loss(params: Tree) -> tuple[Array, Aux]:
                last_real = jnp.minimum(indices, count - 1)
                loss, aux = vmap_tasks(lambda *task: task_loss(params, *task), *tasks, last_real)
                return _share_of_mean(loss, indices, count), aux._replace(metrics={**aux.metrics, "loss": loss})

            grads, aux = jax.grad(share_of_loss, has_aux=True)(params)
            new_state = jax.tree.map(lambda a: _share_of_mean(a, indices, count), aux.state)
            return (grads, new_state), (aux.metrics, aux.carry)

        (grads, state), (metrics, carry) = reduce_tasks(
            micro_batch_gradient, (params, key, state), (episodes, carry), layout
        )
        return grads, Aux(metrics if per_task else jax.tree.map(lambda a: a.mean(0), metrics), state, carry)

    return mean_gradient


def given(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None: a learner need not accept what it does not use."""
    return {name: value for name, value in arguments.items() if value is not None}


def _share_of_mean(values: Array, indices: Array, count: int) -> Array:
    """These tasks' part of the mean over all. Counters are the same in every task, and stay whole."""
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return jnp.where(as_column(indices == 0, values.ndim), values, 0).sum(0, dtype=values.dtype)
    return jnp.where(as_column(indices < count, values.ndim), values, 0).sum(0) / count


def _task_count(episodes: Tree) -> int:
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(episodes)}
    if len(lengths) != 1 or () in lengths:
        shapes = jax.tree.map(jnp.shape, episodes)
        raise InputError(f"Every array of the episodes needs the same leading task axis, but they are {shapes}.")
    return lengths.pop()[0]
