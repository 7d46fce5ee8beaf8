"""Sine and cosine together, in vector instructions. XLA's CPU backend takes one number at a time.

Cody and Waite's reduction brings x to r = x − kπ/2 within ±π/4, where Taylor's series reach float32's precision.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

BITS = 11  # of each part of π/2, so that its product with any k up to 2¹³ is exact
LARGEST = 2**13


def sine(x: Array) -> Array:
    return sine_and_cosine_p.bind(x)[0]


def cosine(x: Array) -> Array:
    return sine_and_cosine_p.bind(x)[1]


def _parts_of_half_pi() -> list[np.float32]:
    rest, parts = math.pi / 2, []
    for _ in range(3):
        fraction, exponent = math.frexp(rest)
        parts.append(math.ldexp(round(fraction * 2**BITS), exponent - BITS))
        rest -= parts[-1]
    return [np.float32(part) for part in (*parts, rest + math.cos(math.pi / 2))]  # which is what float64 lacks of π/2


def _series(square: Array, first: int) -> Array:
    """Σ (−r²)ⁱ / (first + 2i)!, from i = 1."""
    total = jnp.zeros_like(square)
    for power in range(first + 8, first, -2):
        total = square * (np.float32(1 / math.factorial(power)) - total)
    return -total


def _by_series(x: Array) -> list[Array]:
    k, r = lax.round(x * np.float32(2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN), x
    for part in _parts_of_half_pi():
        r = r - k * part
    quarter, small_sine, small_cosine = k.astype(jnp.int32), r + r * _series(r * r, 1), 1 + _series(r * r, 0)

    def turned(quarter: Array) -> Array:
        value = jnp.where(quarter & 1 == 0, small_sine, small_cosine)
        return jnp.where(quarter & 2 == 0, value, -value)

    return [turned(quarter), turned(quarter + 1)]


def _by_xla(x: Array) -> list[Array]:
    return [lax.sin(x), lax.cos(x)]


def _on_cpu(x: Array) -> list[Array]:
    return lax.cond(jnp.abs(x).max(initial=0) <= LARGEST, _by_series, _by_xla, x)


def _jvp(primals: Any, tangents: Any) -> Any:
    sine, cosine = sine_and_cosine_p.bind(*primals)
    return [sine, cosine], [tangents[0] * cosine, tangents[0] * -sine]


sine_and_cosine_p = Primitive("metajax_sine_and_cosine")
sine_and_cosine_p.multiple_results = True
sine_and_cosine_p.def_impl(_by_xla)
sine_and_cosine_p.def_abstract_eval(lambda x: [x, x])
ad.primitive_jvps[sine_and_cosine_p] = _jvp
batching.primitive_batchers[sine_and_cosine_p] = lambda x, axes: (sine_and_cosine_p.bind(*x), [*axes] * 2)
mlir.register_lowering(sine_and_cosine_p, mlir.lower_fun(_by_xla))
mlir.register_lowering(sine_and_cosine_p, mlir.lower_fun(_on_cpu), platform="cpu")
