import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.models.ops import conv, first_block
from tests.helpers import KEY, assert_close


def textbook(model, weights, x, mask):
    for block in (weights[f"block{i}"] for i in range(len(model.filters))):
        strides = (1, 1) if model.pool else (2, 2)
        x = jax.lax.conv_general_dilated(
            x, block["kernel"], strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = (x - x[mask].mean((0, 1, 2))) / jnp.sqrt(x[mask].var((0, 1, 2)) + model.epsilon)
        x = nn.relu(x * block["scale"] + block["shift"])
        x = nn.max_pool(x, (2, 2), (2, 2), model.pool_padding) if model.pool else x
    return x.reshape(len(x), -1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((8, 12, 3), {}), ((9, 10, 1), {}), ((10, 7, 1), {"pool": False}), ((7, 7, 3), {"pool_padding": "SAME"})],
)
@pytest.mark.parametrize("masked", [False, True])
def test_equals_the_textbook_network(shape, options, masked, float64, monkeypatch):
    if masked:  # also take the path of large batches
        monkeypatch.setattr(first_block, "LARGE_BYTES", 0)
        monkeypatch.setattr(conv, "CHUNK_BYTES", 0)
    model = mj.models.Conv4(filters=(9, 4), **options)
    network, x = mj.as_network(model), jax.random.normal(KEY, (4, *shape)) + 3
    weights = optax.tree.random_like(KEY, network.init(KEY, x), dtype=jnp.float64)  # some scales are negative
    mask = np.array([not masked, True, True, True])

    def ours(weights):
        outputs, statistics = network.apply(weights, x, mask=mask if masked else None)
        return jnp.stack([outputs, network.apply(weights, x, statistics=statistics)[0]])

    def summary(function):
        return jax.jit(jax.value_and_grad(lambda w: jnp.sin(function(w)[:, mask]).sum()))(weights)

    assert_close(summary(ours), summary(lambda w: jnp.stack([textbook(model, w, x, mask)] * 2)), 1e-7, 1e-8)


def test_pixels_far_from_zero_lose_no_precision():
    model, x = mj.models.Conv4(filters=(4,), pool=False), 200 + jax.random.normal(KEY, (4, 7, 7, 1))
    network = mj.as_network(model)
    weights = network.init(KEY, x)
    assert_close(network.apply(weights, x)[0], textbook(model, weights, x, np.ones(4, bool)), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "shape", "width"),
    [
        ({"filters": 64, "pool": False, "spatial_mean": True}, (28, 28, 1), 64),
        ({"filters": 64, "pool": False}, (28, 28, 1), 256),
        ({"filters": 64}, (28, 28, 1), 64),
        ({"filters": 32}, (84, 84, 3), 800),
        ({"filters": 32, "pool_padding": "SAME"}, (84, 84, 3), 1152),
    ],
)
def test_embedding_widths_of_the_papers(options, shape, width):
    outputs, _ = jax.eval_shape(mj.models.Conv4(**options).init_with_output, KEY, jnp.zeros((2, *shape)))
    assert outputs.shape == (2, width)


@pytest.mark.parametrize("shape", [(2, 28, 28), (2, 8, 8, 1), (2, 3, 32, 32)])
def test_refuses_other_shapes(shape):
    with pytest.raises(mj.InputError, match="height, width, channels"):
        mj.models.Conv4(5).init(KEY, jnp.zeros(shape))


@pytest.mark.parametrize("model", [mj.models.Conv4(filters=(4,)), mj.models.MLP(batch_norm=True), mj.PIXELS])
def test_stored_pixels_mean_the_same_as_an_episodes(model):
    network, x = mj.as_network(model), np.random.default_rng(0).integers(0, 256, (3, 4, 4, 1), np.uint8)
    weights = network.init(KEY, x)
    assert_close(network.apply(weights, x), network.apply(weights, x / 255))
