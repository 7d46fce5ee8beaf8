"""Equinox modules compute what they compute without metajax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import metajax as mj
from metajax.core import tracing
from tests.helpers import KEY, assert_close, distance, head_of, maml_by_hand, meta_gradient, padded, random_episode
from tests.models.test_own_models import answers


class Equinox(eqx.Module):
    conv: eqx.nn.Conv1d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    a_head: eqx.nn.Linear

    def __init__(self, rate=0.0, mode="batch"):
        self.conv, self.norm = eqx.nn.Conv1d(2, 4, 3, key=KEY), eqx.nn.BatchNorm(4, "examples", mode=mode)
        self.dropout, self.a_head = eqx.nn.Dropout(rate), eqx.nn.Linear(4, 3, key=KEY)

    def __call__(self, x, state, *, key=None):
        h, state = self.norm(self.conv(x), state)
        return self.a_head(self.dropout(jnp.tanh(h), key=key).mean(1)), state


def over_batch(model, x, state):
    return jax.vmap(model, (0, None), (0, None), "examples")(x, state)


def test_equinox_is_plain_equinox():
    (model, state), episode = eqx.nn.make_with_state(Equinox)(), random_episode((2, 5))
    learner, x = mj.maml((model, state), inner=optax.sgd(0.1), norm="transductive"), episode.support.x
    params = learner.init(KEY, episode)
    _, expected = maml_by_hand(
        lambda w, x: over_batch(eqx.combine(w, model), x, state)[0], mj.losses.cross_entropy, params, episode
    )
    assert_close(meta_gradient(learner, params, episode), expected)
    assert_close(answers((model, state), x[:2], padded(episode.support)), over_batch(model, x, state)[0][:2])
    assert head_of((model, state), x) == {"a_head/weight", "a_head/bias"}
    assert "conv_general_dilated" not in tracing.primitives(mj.as_network((model, state)).apply, params, x)
    with pytest.raises(mj.InputError, match=r"\(model, state\)"):
        mj.maml(model)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_modes_and_running_statistics(mode):
    (model, state), support = eqx.nn.make_with_state(Equinox)(0.5, mode), random_episode((2, 5)).support
    _, state = over_batch(eqx.tree_at(lambda m: m.dropout.p, model, 0.0), 2 * support.x + 1, state)
    expected, _ = over_batch(eqx.nn.inference_mode(model), support.x, state)
    assert_close(answers((model, state), support.x, support, norm="running"), expected)
    network, same = mj.as_network((model, state)), jnp.stack([support.x[0]] * 2)
    first, second = network.apply(network.init(KEY, same), same, key=KEY)[0]
    assert distance(first, second) > 1e-3


def test_an_equinox_model_trains_resumes_and_takes_a_mask_of_its_own_shape(tmp_path):
    model = eqx.nn.MLP(1, 1, 8, 2, key=KEY)
    mask = eqx.tree_at(lambda m: m.layers[0].bias, jax.tree.map(lambda _: False, eqx.filter(model, eqx.is_array)), True)
    learner = mj.maml(model, mj.losses.mse, optax.sgd(0.01), learn=mask)
    runs = [
        mj.train(learner, mj.data.sinusoids(), optax.adam(0.01), n, 2, folder=f)
        for n, f in ((2, tmp_path), (4, tmp_path), (4, None))
    ]
    assert_close(runs[1].params, runs[2].params)
    trained = eqx.combine(runs[1].params, model)
    assert (
        distance(trained.layers[0].weight, model.layers[0].weight)
        == 0
        < distance(trained.layers[0].bias, model.layers[0].bias)
    )
