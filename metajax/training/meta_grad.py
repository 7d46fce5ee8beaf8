"""The mean meta-gradient over many tasks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.adapters import fill
from metajax.core.batches import as_column, leading_size
from metajax.core.learner import Learner, as_learner, given
from metajax.core.types import Aux, Tree
from metajax.training.devices import Devices, plan, reduce_tasks, vmap_tasks


def meta_grad(
    learner: Learner, *, devices: Devices = None, micro_batch: int | None = None, per_task: bool = False
) -> Callable[..., tuple[Tree, Aux]]:
    """Make `(params, episodes, key, state=None, carry=None) -> (grads, aux)` over a leading task axis.

    Task `i` gets `jax.random.fold_in(key, i)`, so the answer is the same however the tasks are spread.
    `aux.metrics` includes the `loss`, and `aux.state` is the mean of the tasks' states. With `frozen=`, the
    leaves of that tree that are not None stand in for those of `params`, and nothing is computed for them.

    Args:
        learner: anything with a learner's `loss`.
        devices: how many to use, or which. The default is all.
        micro_batch: how many tasks a device runs at once. The default is the fastest for the backend.
        per_task: keep the task axis of `aux.metrics`.
    """
    learner = as_learner(learner)
    learner.require("A meta-gradient", "loss")

    @jax.jit
    def mean_gradient(
        params: Tree, episodes: Tree, key: Array, state: Tree = None, carry: Tree = None, frozen: Tree = None
    ) -> tuple[Tree, Aux]:
        count = leading_size(episodes, "Every array of the episodes needs the same leading task axis.")
        layout = plan(count, (params, frozen, jax.tree.map(lambda a: a[0], episodes)), devices, micro_batch)

        def micro_batch_gradient(shared: Tree, tasks: Tree, indices: Array) -> tuple[Tree, Tree]:
            params, frozen, key, state = shared

            def task_loss(params: Tree, episode: Tree, carry: Tree, index: Array) -> tuple[Array, Aux]:
                extras = given(state=state, carry=carry)
                params = params if frozen is None else fill(params, frozen)
                return learner.loss(params, episode, jax.random.fold_in(key, index), **extras)

            def share_of_loss(params: Tree) -> tuple[Array, Aux]:
                last_real = jnp.minimum(indices, count - 1)
                loss, aux = vmap_tasks(lambda *task: task_loss(params, *task), *tasks, last_real)
                return share_of_mean(loss, indices, count), aux._replace(metrics={**aux.metrics, "loss": loss})

            grads, aux = jax.grad(share_of_loss, has_aux=True)(params)
            new_state = jax.tree.map(lambda a: share_of_mean(a, indices, count), aux.state)
            return (grads, new_state), (aux.metrics, aux.carry, aux.samples)

        (grads, state), (metrics, carry, samples) = reduce_tasks(
            micro_batch_gradient, (params, frozen, key, state), (episodes, carry), layout
        )
        return grads, Aux(metrics if per_task else jax.tree.map(lambda a: a.mean(0), metrics), state, carry, samples)

    return mean_gradient


def share_of_mean(values: Array, indices: Array, count: int) -> Array:
    """These tasks' part of the mean over all. Counters are the same in every task, and stay whole."""
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return jnp.where(as_column(indices == 0, values.ndim), values, 0).sum(0, dtype=values.dtype)
    return jnp.where(as_column(indices < count, values.ndim), values, 0).sum(0) / count
