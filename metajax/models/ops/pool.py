"""Max-pooling as elementwise choices, which differentiate cheaply to any order.

A tie's whole derivative goes to its first element in row-major order, as in XLA's own pooling.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.models.ops.stored import stored

FEWEST_STORED = 2**12


def max_pool(x: Array, window: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]) -> Array:
    """The same values and derivatives as `lax.reduce_window` with `lax.max`; one entry per axis of `x`."""
    if any(low or high for low, high in padding):
        x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(*pad, 0) for pad in padding])
    counts = [(size - taps) // stride + 1 for size, taps, stride in zip(x.shape, window, strides, strict=True)]
    if tuple(window) == tuple(strides):
        x = lax.slice(x, [0] * x.ndim, np.multiply(counts, window).tolist())
        return _tile_maxima(x.reshape([size for pair in zip(counts, window, strict=True) for size in pair]))
    for axis in reversed(range(x.ndim)):
        span = (counts[axis] - 1) * strides[axis] + 1
        x = reduce(larger, [lax.slice_in_dim(x, tap, tap + span, strides[axis], axis) for tap in range(window[axis])])
    return x


@jax.custom_jvp
def larger(a: Array, b: Array) -> Array:
    return jnp.maximum(a, b)


@larger.defjvp
def _larger_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    a, b = primals
    return larger(a, b), lax.select(a >= b, *tangents)


def _taps(tiles: Array) -> list[Array]:
    """The axes of `tiles` alternate: which tile, and where in it."""
    return [tiles[tuple(i for at in tap for i in (slice(None), at))] for tap in np.ndindex(tiles.shape[1::2])]


@jax.custom_jvp
def _tile_maxima(tiles: Array) -> Array:
    return reduce(jnp.maximum, _taps(tiles))


@_tile_maxima.defjvp
def _tile_maxima_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Keeps one byte for each tile, and transposes to a single pass."""
    (tiles,), (tangent,) = primals, tangents
    maxima, window, inside = _tile_maxima(tiles), tiles.shape[1::2], tuple(range(1, tiles.ndim, 2))
    numbers = np.arange(math.prod(window), dtype=np.min_scalar_type(math.prod(window)))
    winner = jnp.zeros(maxima.shape, numbers.dtype)
    for number, tap in reversed(list(zip(numbers, _taps(tiles), strict=True))):
        winner = jnp.where(tap == maxima, number, winner)

    @partial(jax.checkpoint, prevent_cse=False)  # or a loop would keep the whole mask
    def pick(winner: Array, tangent: Array) -> Array:
        places = np.expand_dims(numbers.reshape(window), tuple(range(0, tiles.ndim, 2)))
        return jnp.where(jnp.expand_dims(winner, inside) == places, tangent, 0).sum(inside)

    return maxima, _stored(pick(_stored(winner), tangent))


def _stored(x: Array) -> Array:
    """XLA would otherwise compute it for every tap."""
    return stored(x) if x.size >= FEWEST_STORED else x
