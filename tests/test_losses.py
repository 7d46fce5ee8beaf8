import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.core.batches import minibatch
from tests.helpers import KEY, assert_close


def test_cross_entropy_is_optaxs():
    logits, y = jax.random.normal(KEY, (7, 4)), jnp.arange(7) % 4
    soft = jax.nn.softmax(logits[::-1])
    assert_close(mj.losses.cross_entropy(logits, y), optax.softmax_cross_entropy_with_integer_labels(logits, y).mean())
    assert_close(mj.losses.cross_entropy(logits, soft), optax.softmax_cross_entropy(logits, soft).mean())


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_never_ignored(label):
    assert jnp.isnan(mj.losses.cross_entropy(jnp.zeros((1, 3)), jnp.array([label])))


def test_mse_never_broadcasts():
    assert mj.losses.mse(jnp.array([[1.0], [2.0]]), jnp.array([1.0, 4.0])) == 2
    with pytest.raises(mj.InputError, match="each target"):
        mj.losses.mse(jnp.ones((2, 3)), jnp.ones((2, 1)))


def test_a_constant_model_scores_chance_and_nan_is_no_prediction():
    y = jnp.zeros(3, int)
    assert mj.losses.accuracy(jnp.zeros((3, 4)), y) == 0.25
    assert jnp.isnan(mj.losses.accuracy(jnp.array([[jnp.nan, 0.0]] * 3), y))


@given(st.integers(2, 9), st.integers(1, 9))
def test_mini_batches_use_every_example_once_before_any_twice(rows, batch_size):
    batch_size, batch = min(rows, batch_size), mj.Batch(jnp.arange(rows), jnp.arange(rows))
    walk = jax.jit(jax.vmap(lambda step: minibatch(batch, step, batch_size, KEY).x))(jnp.arange(12 * rows))
    epochs = np.asarray(walk).reshape(-1, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert len(np.unique(epochs, axis=0)) > 1
