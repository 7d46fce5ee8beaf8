"""An LSTM cell of plain functions, for rules and heads that are written without Flax."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.types import Tree


def init_cell(key: Array, inputs: int, width: int) -> Tree:
    """`inputs` counts all that the cell reads, its own last output included. It starts by remembering."""
    kernel = jax.random.normal(key, (4, width, inputs)) / math.sqrt(inputs)
    return {"kernel": kernel, "bias": jnp.zeros((4, width, 1)).at[1].set(1)}


def cell(params: Tree, memory: Array, *inputs: Array) -> tuple[Array, Array]:
    """The new memory and output. Arrays are `[features, batch]`, which keeps each gate contiguous."""
    x = jnp.concatenate(inputs)
    write, keep, show, candidate = (w @ x + b for w, b in zip(params["kernel"], params["bias"], strict=True))
    memory = _sigmoid(keep) * memory + _sigmoid(write) * jnp.tanh(candidate)
    return memory, _sigmoid(show) * jnp.tanh(memory)


def _sigmoid(x: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # on a CPU, faster than XLA's logistic
