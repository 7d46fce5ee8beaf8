"""Users' own models: stock Linen and NNX layers, and plain functions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax as mj
from metajax.core.tracing import primitives
from tests.helpers import (
    KEY,
    assert_close,
    assert_identical,
    assert_matches_finite_differences,
    distance,
    random_episode,
)

IMAGES = (6, 6, 2)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x))
        x = nn.Dropout(0.3)(nn.max_pool(nn.tanh(x), (2, 2), (2, 2)), deterministic=not train)
        return nn.Dense(3)(x.reshape(len(x), -1))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.norm = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.a_head = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(36, 3, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.max_pool(nnx.tanh(self.norm(self.conv(x))), (2, 2), (2, 2)))
        return self.a_head(x.reshape(len(x), -1))


def sequential():
    norm, dropout = nn.BatchNorm(use_running_average=False), nn.Dropout(0.3, deterministic=False)
    return nn.Sequential([nn.Conv(4, (3, 3)), norm, nn.tanh, dropout, lambda x: x.mean((1, 2)), nn.Dense(3)])


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        cell = nn.LSTMCell(4, param_dtype=x.dtype)
        return nn.Dense(3)(nn.RNN(cell)(x)[:, -1])


class TiedAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        twice = nn.Dense(x.shape[-1])
        x = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2)(twice(x))
        return nn.Dense(3)(twice(nn.LayerNorm()(x)).mean(1))


STOCK = pytest.mark.parametrize("make", [Linen, Nnx, sequential])


@STOCK
def test_meta_gradient_through_batch_norm_and_dropout(make, float64):
    assert_matches_finite_differences(mj.maml(make(), steps=2), random_episode(IMAGES))


@pytest.mark.parametrize("make", [Recurrent, TiedAttention])
def test_meta_gradient_of_sequence_models(make, float64):
    assert_matches_finite_differences(mj.maml(make(), steps=2), random_episode((3, 4)))


@STOCK
def test_modes(make):
    network, x = mj.as_network(make()), random_episode(IMAGES).support.x
    weights = network.init(KEY, x)
    outputs, statistics = network.apply(weights, x)
    assert_close(network.apply(weights, x[:1], statistics=statistics)[0], outputs[:1])
    assert distance(network.apply(weights, x[:3])[0], outputs[:3]) > 1e-3
    assert_close(network.apply(weights, x, mask=jnp.arange(6) < 3)[0][:3], network.apply(weights, x[:3])[0])

    first, again, other = (network.apply(weights, x, key=jax.random.key(seed))[0] for seed in (1, 1, 2))
    assert_identical(first, again)
    assert min(distance(first, other), distance(first, outputs)) > 1e-3
    if jax.default_backend() == "cpu":
        assert not {"conv_general_dilated", "reduce_window_max"} & set(primitives(network.apply, weights, x))


def test_batch_norm_is_flaxs_own():
    x, module = random_episode(IMAGES).support.x, Linen()
    variables = module.init(KEY, x, False)
    outputs, statistics = mj.as_network(module).apply(variables["params"], x)
    convolved = nn.Conv(4, (3, 3)).apply({"params": variables["params"]["Conv_0"]}, x)
    assert_close(statistics["BatchNorm_0"], {"mean": convolved.mean((0, 1, 2)), "var": convolved.var((0, 1, 2))})
    assert_close(outputs, module.apply({**variables, "batch_stats": statistics}, x, False))


def test_the_users_nnx_module_is_untouched():
    module, episode = Nnx(), random_episode(IMAGES)
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngKey))))
    learner = mj.anil(module)
    params = learner.init(KEY, episode)
    adapted = learner.adapt(params, episode.support, KEY)
    assert distance(adapted.weights["a_head"], params["a_head"]) > 0
    assert_identical(nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngKey))), before)
    assert type(module.norm) is nnx.BatchNorm


def test_dropout_keys_differ_by_task_and_by_inner_and_outer_step():
    seen = []

    def apply(weights, x, key):
        if key is not None:
            jax.debug.callback(lambda draw: seen.append(float(draw)), jax.random.uniform(key))
        return x * weights

    learner = mj.maml(mj.Model(lambda key, x: jnp.ones(1), apply), mj.losses.mse, steps=3, norm="transductive")
    mj.train(learner, mj.data.sinusoids(), optax.sgd(0.0), steps=2, tasks_per_step=2, devices=1, micro_batch=1)
    jax.effects_barrier()
    assert len(set(seen)) == 2 * 2 * (3 + 1)


def test_bad_models_and_inputs_are_named():
    with pytest.raises(mj.InputError, match="Linen or NNX"):
        mj.maml(lambda x: x)
    learner = mj.maml(mj.models.MLP(3))
    with pytest.raises(mj.InputError, match=r"examples of shape \(5,\)"):
        learner.adapt(learner.init(KEY, random_episode()), random_episode((5,)).support, KEY)
