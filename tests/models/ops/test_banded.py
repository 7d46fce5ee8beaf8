"""Convolutions by a banded matrix equal XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import metajax as mj
from metajax.models.ops import banded
from tests.helpers import assert_close

PADS = st.tuples(st.integers(-1, 3), st.integers(-1, 3))


def by_xla(x, kernel, padding):
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def draw(*shapes):
    return [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]


@given(st.tuples(*[st.integers(1, 5)] * 4), st.tuples(st.integers(7, 10), st.integers(7, 10)), st.tuples(PADS, PADS))
@settings(max_examples=10)
def test_any_window_and_padding(kernel_shape, space, padding):
    x, kernel = draw((2, *space, kernel_shape[2]), kernel_shape)
    assert_close(jax.jit(banded.convolve, static_argnums=2)(x, kernel, padding), by_xla(x, kernel, padding), atol=1e-4)


def test_a_tuned_convolution_of_few_channels_takes_it_and_keeps_its_derivatives(monkeypatch):
    calls, convolve = [], banded.convolve
    monkeypatch.setattr(banded, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")

    def loss(x, kernel):
        return jnp.tanh(by_xla(x, kernel / 5, ((2, 1), (0, 2)))).sum()

    arguments = draw((2, 9, 8, 3), (5, 5, 3, 4))
    assert_close(*(jax.jit(jax.grad(each, (0, 1)))(*arguments) for each in (mj.tuned(loss), loss)), atol=1e-4)
    assert len(calls) >= 3 or jax.devices()[0].platform != "cpu"
