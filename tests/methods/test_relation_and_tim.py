"""Relation Networks and α-TIM against their equations, written out by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, random_episode

EPISODE = random_episode((8,), shots=2, queries=4)
(Z, Y, _), (QUERIES, TRUTH, _), _ = jax.device_get(EPISODE)


def run(learner):
    """The parameters, the queries' outputs and the loss."""

    def program():
        params = learner.init(KEY, EPISODE)
        outputs = learner.predict(learner.adapt(params, EPISODE.support, KEY), EPISODE.query.x)
        return params, outputs, learner.loss(params, EPISODE, KEY)[0]

    return jax.device_get(jax.jit(program)())


def test_a_relation_is_the_modules_sigmoid_on_maps_joined_by_channel():
    module = nn.Sequential([nn.Conv(3, (2, 2), padding="VALID"), nn.tanh, nn.Dense(1)])
    params, outputs, loss = run(mj.relation(mj.PIXELS, module, shape=(2, 2, 2)))
    pairs = [np.dstack([Z[k == Y].mean(0).reshape(2, 2, 2), q.reshape(2, 2, 2)]) for q in QUERIES for k in range(3)]
    relations = jax.nn.sigmoid(module.apply({"params": params["head"]}, np.stack(pairs))).reshape(-1, 3)
    assert_close(np.exp(outputs), relations)
    assert_close(loss, np.square(relations - np.eye(3)[TRUTH]).sum(1).mean())


@pytest.mark.parametrize(("norm", "measured"), [("support", Z), ("transductive", QUERIES)])
def test_the_modules_batch_norm_measures_the_pairs_that_norm_names(norm, measured):
    module = nn.Sequential([lambda pair: (pair[:, :8] * pair[:, 8:]).sum(1, keepdims=True), nn.BatchNorm(epsilon=0)])
    _, outputs, _ = run(mj.relation(mj.PIXELS, module, norm=norm))
    centres = np.stack([Z[k == Y].mean(0) for k in range(3)])
    products = measured @ centres.T
    assert_close(np.exp(outputs), jax.nn.sigmoid((QUERIES @ centres.T - products.mean()) / products.std()))


def test_a_wrong_shape_or_module_is_named():
    with pytest.raises(mj.InputError, match=r"8 numbers.*\(3, 3\)"):
        mj.relation(mj.PIXELS, shape=(3, 3)).init(KEY, EPISODE)
    with pytest.raises(mj.InputError, match="one number for each pair"):
        mj.relation(mj.PIXELS, nn.Dense(2)).init(KEY, EPISODE)


@pytest.mark.parametrize("alpha", [0.5, 1, 7])
def test_alpha_tim_takes_adams_steps_on_its_objective(alpha):
    z, queries = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (Z, QUERIES))

    def probabilities(w, z):
        return jax.nn.softmax(-15 / 2 * jnp.square(z[:, None] - w).sum(-1))

    def entropy(p):
        return jax.scipy.special.entr(p).sum(-1) if alpha == 1 else (1 - (p**alpha).sum(-1)) / (alpha - 1)

    def objective(w):
        p = probabilities(w, queries)
        return -jnp.log(probabilities(w, z)[np.arange(len(z)), Y]).mean() + entropy(p).mean() - entropy(p.mean(0))

    def step(carry, _):
        updates, state = adam.update(jax.grad(objective)(carry[0]), carry[1])
        return (carry[0] + updates, state), None

    adam, start = optax.adam(0.01), np.stack([z[k == Y].mean(0) for k in range(3)])
    (w, _), _ = jax.lax.scan(step, (start, adam.init(start)), length=20)
    _, outputs, _ = run(mj.alpha_tim(mj.PIXELS, alpha, adam, 20))
    assert_close(jax.nn.softmax(outputs), probabilities(w, queries), atol=1e-4)
    assert np.abs(probabilities(w, queries) - probabilities(start, queries)).max() > 0.1


def test_absent_classes_mislead_shannons_entropy_more_than_alphas():
    random, y = np.random.default_rng(0), np.arange(10).repeat(60)
    classes = mj.data.from_arrays((random.normal(size=(10, 16))[y] + random.normal(size=(600, 16))).astype("f"), y).all
    tasks = mj.data.unequal_episodes(classes, 5, 5, 10, absent=3)
    shannon, tsallis = (
        mj.evaluate(mj.alpha_tim(mj.PIXELS, alpha, optax.adam(3e-3), 100), {"embedding": {}, "head": {}}, tasks, 30)
        for alpha in (1, 7)
    )
    assert tsallis.transductive
    assert tsallis.mean > shannon.mean + 0.1


@pytest.mark.parametrize("setting", [{"alpha": 0}, {"temperature": np.inf}, {"steps": -1}])
def test_bad_settings_of_alpha_tim_are_refused(setting):
    with pytest.raises(mj.InputError, match=next(iter(setting))):
        mj.alpha_tim(mj.PIXELS, **setting)
