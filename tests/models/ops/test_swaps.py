"""The sine and the products that are swapped into a program have the values of those that they replace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.core.tracing import primitives
from metajax.models.ops.rewrite import as_matrices
from tests.helpers import assert_close
from tests.models.ops.test_conv import derivatives, normal

COUNT = 2**13


@pytest.fixture(scope="module")
def waves():
    """Compiled as users run it, since an optimisation could undo the reduction's careful order."""
    function, x = mj.tuned(lambda x: (jnp.sin(x), jnp.cos(x))), np.zeros(COUNT, "f")
    assert not {"sin", "cos"} & set(primitives(function, x))
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    return jax.jit(function).lower(x).compile(options)


def assert_within_a_few_ulps(waves, x):
    x = x.astype("f")
    for found, exact in zip(waves(x), (np.sin(x.astype(float)), np.cos(x.astype(float))), strict=True):
        np.testing.assert_array_max_ulp(np.asarray(found), exact.astype("f"), 3)


@given(st.integers(-100, 126) | st.integers(0, 14), st.integers(0, 100))
def test_sine_and_cosine_are_accurate_at_every_scale(waves, exponent, seed):
    assert_within_a_few_ulps(waves, 2.0**exponent * np.random.default_rng(seed).uniform(-1, 1, COUNT))


def test_they_are_accurate_beside_their_zeros_and_keep_what_is_not_finite(waves):
    assert_within_a_few_ulps(waves, np.arange(COUNT) % 5_200 * np.pi / 2)
    assert np.isnan(waves(np.resize(np.float32([1, np.nan, np.inf]), COUNT))[0][:3]).tolist() == [False, True, True]


def test_their_derivatives_and_batches():
    def function(x):
        return jnp.sin(3 * x) * jnp.cos(x)

    x = tuple(each.astype("f") for each in normal((2, 300)))
    assert_close(derivatives(jax.vmap(mj.tuned(function)), x), derivatives(function, x), 1e-4, 1e-2)


@given(st.data())
def test_any_product_as_matrices(data):
    roles = data.draw(st.lists(st.sampled_from(["left", "right", "batch", "summed"]), min_size=1, max_size=5))
    sizes = [data.draw(st.integers(1, 3)) for _ in roles]
    a, b = (
        data.draw(st.permutations([i for i, role in enumerate(roles) if role != other])) for other in ("right", "left")
    )
    axes = [
        [[side.index(i) for i, role in enumerate(roles) if role == kind] for side in (a, b)]
        for kind in ("summed", "batch")
    ]

    def product(x, y):
        return jax.lax.dot_general(x, y, axes)

    with jax.enable_x64():
        operands = normal(*([sizes[i] for i in side] for side in (a, b)))
        assert_close(derivatives(as_matrices(product), operands), derivatives(product, operands), 1e-9, 1e-9)
