"""Whose batch statistics normalise the queries: the choices for `norm=`."""

from typing import Literal, get_args

import optax
from jax import lax

from metajax.core.errors import InputError
from metajax.core.types import Tree

Norm = Literal["support", "running", "transductive"]
RUNNING_STEP = 0.1  # how far running statistics move towards each step's


def check_norm(norm: str) -> None:
    if norm not in get_args(Norm):
        raise InputError(f"norm must be one of {', '.join(get_args(Norm))}, not {norm!r}.")


def update_running(running: Tree, measured: Tree) -> Tree:
    return optax.incremental_update(lax.stop_gradient(measured), running, RUNNING_STEP)
