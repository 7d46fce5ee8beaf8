"""Whose batch statistics normalise the queries: the choices for `norm=`."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.batches import row_mask
from metajax.core.errors import InputError
from metajax.core.types import Batch, Network, Tree

Norm = Literal["support", "running", "transductive"]
RUNNING_STEP = 0.1  # how far running statistics move towards each step's


def check_norm(norm: str) -> None:
    if norm not in get_args(Norm):
        raise InputError(f"norm must be one of {', '.join(get_args(Norm))}, not {norm!r}.")


def update_running(running: Tree, measured: Tree) -> Tree:
    def update(old: Array, new: Array) -> Array:
        return optax.incremental_update(new, old, RUNNING_STEP) if jnp.issubdtype(old.dtype, jnp.inexact) else new

    return jax.tree.map(update, running, lax.stop_gradient(measured))


def first_running(network: Network, weights: Tree, batch: Batch) -> Tree:
    """Where running statistics start: at those that the model came with, or else at the batch's."""
    own: Tree = {} if network.has_statistics else None
    return network.apply(weights, batch.x, statistics=own, mask=row_mask(batch))[1]


def require_state(state: Tree) -> None:
    if state is None:
        raise InputError(
            "This learner adapts with state that it gathered in training: pass state=run.state. For an untrained "
            "one, pass state=learner.init_state(params, episode)."
        )
