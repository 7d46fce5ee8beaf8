"""Max-pooling as elementwise choices, which differentiate cheaply to any order."""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def larger(a: Array, b: Array) -> Array:
    """The maximum, with a tie's whole derivative going to `a`, as in XLA's own pooling."""
    return jnp.maximum(a, b)


@larger.defjvp
def _larger_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    a, b = primals
    return larger(a, b), lax.select(a >= b, *tangents)


def max_pool(x: Array, window: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]) -> Array:
    """The same values and derivatives as `lax.reduce_window` with `lax.max`; one entry per axis of `x`."""
    if any(low or high for low, high in padding):
        x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(*pad, 0) for pad in padding])
    for axis in reversed(range(x.ndim)):  # last axis first, so ties go to the first in row-major order
        taps, stride = window[axis], strides[axis]
        count = (x.shape[axis] - taps) // stride + 1
        if taps != stride:
            span = (count - 1) * stride + 1
            x = reduce(larger, [lax.slice_in_dim(x, tap, tap + span, stride, axis) for tap in range(taps)])
        elif taps > 1:
            x = lax.slice_in_dim(x, 0, count * taps, axis=axis)
            x = x.reshape(*x.shape[:axis], count, taps, *x.shape[axis + 1 :])
            x = reduce(larger, jnp.unstack(x, axis=axis + 1))
    return x
