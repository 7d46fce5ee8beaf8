"""Making XLA's CPU backend compute an array once, rather than again inside each of its users."""

import jax.numpy as jnp
from jax import Array, lax

from metajax.models.ops.conv import on_cpu


def stored(x: Array) -> Array:
    """The same array. XLA fuses through a barrier, but not through a branch."""
    return lax.cond(lax.optimization_barrier(True), lambda: x, lambda: jnp.zeros_like(x)) if on_cpu() else x
