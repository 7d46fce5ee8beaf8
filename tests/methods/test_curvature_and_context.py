"""Meta-Curvature and CAVIA against their equations, written out by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, maml_by_hand, meta_gradient, random_episode, smooth_net

SGD, WAVE = optax.sgd(0.1), mj.data.sinusoids().sample(KEY)


def disturbed(learner, episode):
    """Parameters whose matrices are not symmetric, so that a transposition would show."""

    def make():
        params = learner.init(KEY, episode)
        return optax.tree.add_scale(params, 0.3, optax.tree.random_like(KEY, params))

    return jax.jit(make)()


def adapted(learner, params, episode):
    return jax.jit(lambda: learner.adapt(params, episode.support, KEY).weights)()


def support_gradient(apply, weights, episode):
    return jax.jit(jax.grad(lambda w: mj.losses.cross_entropy(apply(w, episode.support.x), episode.support.y)))(weights)


def test_a_step_is_the_kronecker_product_of_the_matrices_times_the_gradient():
    model = nn.Sequential([nn.Conv(4, (3, 2)), nn.tanh, lambda x: x.mean((1, 2)), nn.Dense(3)])
    learner, episode = mj.meta_curvature(model, inner=SGD), random_episode((4, 4, 5))
    params = disturbed(learner, episode)
    weights, curvature = params["weights"], params["rule"]["curvature"]
    grads = support_gradient(lambda w, x: model.apply({"params": w}, x), weights, episode)
    for layer, new in adapted(learner, params, episode).items():
        m, g = curvature[layer]["kernel"].matrices, grads[layer]
        whole = np.kron(m.get("window", 1), np.kron(m["inputs"], m["outputs"]))
        assert_close(new["kernel"].ravel(), weights[layer]["kernel"].ravel() - 0.1 * whole @ g["kernel"].ravel())
        assert_close(new["bias"], weights[layer]["bias"] - 0.1 * curvature[layer]["bias"] * g["bias"])
    assert curvature["layers_0"]["kernel"].matrices["window"].shape == (6, 6)


def test_axes_are_read_from_the_model_and_stacked_layers_have_their_own_matrices():
    def init(key, x):
        return {"stack": jax.random.normal(key, (2, 6, 6)), "last": jax.random.normal(key, (3, 6))}

    def apply(w, x):
        return jax.lax.scan(lambda h, layer: (jnp.tanh(h @ layer), None), x, w["stack"])[0] @ w["last"].T

    learner, episode = mj.meta_curvature(mj.Model(init, apply), inner=SGD), random_episode()
    params = disturbed(learner, episode)
    grads, curvature = support_gradient(apply, params["weights"], episode), params["rule"]["curvature"]
    stack, last = curvature["stack"].matrices, curvature["last"].matrices
    steps = {
        "stack": stack["inputs"] @ grads["stack"] @ stack["outputs"].mT,
        "last": last["outputs"] @ grads["last"] @ last["inputs"].T,
    }
    assert stack["inputs"].shape == (2, 6, 6)
    assert_close(adapted(learner, params, episode), optax.tree.add_scale(params["weights"], -0.1, steps))


@pytest.mark.parametrize(
    "choices", [{"adapt": "head", "inner": mj.rules.learned_rates(0.1)}, {"adapt": mj.adapters.low_rank(2)}]
)
def test_meta_curvature_starts_as_maml(choices):
    episode, learners = random_episode(), [make(smooth_net(), **choices) for make in (mj.meta_curvature, mj.maml)]
    assert_close(*(adapted(learner, jax.jit(learner.init)(KEY, episode), episode) for learner in learners))


def test_an_appended_context_is_a_bias_that_starts_at_zero_and_alone_adapts():
    model = smooth_net(1)
    learner = mj.cavia(model, mj.losses.mse, SGD, 2, context=3)
    params = disturbed(learner, WAVE)

    def apply(w, x):
        first, head = w["model"]["dense0"], w["model"]["head"]
        bias = first["bias"] + w["context"] @ first["kernel"][1:]
        return jnp.tanh(x @ first["kernel"][:1] + bias) @ head["kernel"] + head["bias"]

    adapts = {**jax.tree.map(lambda _: False, params), "context": True}
    _, expected = maml_by_hand(apply, mj.losses.mse, {**params, "context": jnp.zeros(3)}, WAVE, 0.1, 2, adapts)
    assert_close(meta_gradient(learner, params, WAVE), {"model": expected["model"]})


def test_a_context_scales_and_shifts_each_channel_of_the_features():
    features, model, episode = nn.Conv(4, (2, 2)), smooth_net(), random_episode((3, 3, 2))
    learner = mj.cavia(model, inner=SGD, context=5, features=features)
    params = disturbed(learner, episode)

    def apply(context, x):
        h, film = features.apply({"params": params["features"]}, x), context @ params["film"]
        return model.apply({"params": params["model"]}, h + h * film[:4] + film[4:])

    context = -0.1 * support_gradient(apply, jnp.zeros(5), episode)
    assert_close(adapted(learner, params, episode), {**params, "context": context})


def test_a_context_is_not_appended_to_tokens_or_to_several_inputs():
    for x in (jnp.ones((4, 3), int), {"a": jnp.ones((4, 3))}):
        batch = mj.Batch(x, jnp.zeros(4, int))
        with pytest.raises(mj.InputError, match="Pass features="):
            mj.cavia(smooth_net()).init(KEY, mj.Episode(batch, batch))
    with pytest.raises(mj.InputError, match="context must be at least 1"):
        mj.cavia(smooth_net(), context=0)
