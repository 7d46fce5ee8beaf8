import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.models import transformer
from tests.helpers import (
    KEY,
    assert_close,
    assert_matches_finite_differences,
    distance,
    padded,
    random_episode,
    smooth_net,
)

SMALL = {"layers": 2, "width": 8, "heads": 2}
REGRESSION = mj.in_context(smooth_net(None, batch_norm=True), **SMALL)
CLASSIFIER = mj.in_context(smooth_net(None, batch_norm=True), ways=4, **SMALL)
WAVE = mj.data.sinusoids(6, 4).sample(KEY)


def shaken(params):
    """So that no weight is zero, or tied to another."""
    return optax.tree.add_scale(params, 0.2, optax.tree.random_like(KEY, params))


@pytest.fixture(scope="module", params=["regression", "classification"])
def task(request):
    learner, episode = (REGRESSION, WAVE) if request.param == "regression" else (CLASSIFIER, random_episode())
    params = jax.jit(lambda: shaken(learner.init(KEY, episode)))()
    return jax.jit(lambda support, x: learner.predict(learner.adapt(params, support, KEY), x)), episode


def test_it_is_one_masked_pass_of_flaxs_attention():
    params = jax.jit(lambda: shaken(transformer.init(KEY, 5, 3, **SMALL)))()
    z, labels = jax.random.normal(KEY, (7, 5)), jnp.eye(4, 3)

    def reference():
        tokens = z @ params["input"] + jnp.vstack([labels @ params["label"], jnp.tile(params["blank"], (3, 1))])
        attend, norm = (
            nn.MultiHeadDotProductAttention(2, use_bias=False),
            nn.LayerNorm(1e-5, use_bias=False, use_scale=False),
        )
        for layer in params["layers"]:
            kernels = {name: layer[name] for name in ("query", "key", "value")} | {
                "out": layer["output"].transpose(1, 2, 0)
            }
            weights = {"params": {name: {"kernel": kernel} for name, kernel in kernels.items()}}
            tokens += attend.apply(weights, norm.apply({}, tokens), mask=jnp.arange(7) < 4)
            tokens += nn.gelu(norm.apply({}, tokens) @ layer["hidden"] + layer["bias"]) @ layer["back"]
        return tokens[4:] @ params["answer"]

    def ours():
        return transformer.answer(params, transformer.read(params, z[:4], labels, jnp.ones(4, bool)), z[4:])

    assert_close(jax.jit(ours)(), jax.jit(reference)(), atol=1e-4)


@given(st.permutations(range(6)))
def test_the_order_of_the_support_set_does_not_matter(task, order):
    predict, (support, query, _) = task
    reordered = jax.tree.map(lambda a: a[np.array(order)], support)
    assert_close(predict(reordered, query.x), predict(support, query.x), atol=1e-4)


def test_the_labels_matter_but_not_padding_or_other_queries(task):
    predict, (support, query, _) = task
    outputs = predict(support, query.x)
    assert distance(predict(support._replace(y=jnp.roll(support.y, 1, 0)), query.x), outputs) > 0.01
    assert_close(predict(padded(support), query.x), outputs, atol=1e-4)
    assert_close(predict(support, query.x.at[1:].multiply(-3))[0], outputs[0], atol=1e-4)


def test_the_regressions_gradient_matches_finite_differences(float64):
    assert_matches_finite_differences(REGRESSION, WAVE)


def test_it_learns_to_regress_from_the_context():
    learner, waves = mj.in_context(mj.models.MLP(None, (16,)), layers=2, width=16, heads=2), mj.data.sinusoids()
    run = mj.train(learner, waves, optax.adam(optax.cosine_decay_schedule(1e-2, 600)), 600, 4, devices=1)
    assert mj.evaluate(learner, run.params, waves, 100, devices=1).mean < 1  # without the context, 3 at best


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_outputs_have_the_targets_shape(shape):
    batch = mj.Batch(jnp.ones((5, 2)), jnp.ones((5, *shape)))

    def outputs():
        params = REGRESSION.init(KEY, mj.Episode(batch, batch))
        return REGRESSION.predict(REGRESSION.adapt(params, batch, KEY), batch.x[:4])

    assert jax.eval_shape(outputs).shape == (4, *shape)


def test_mistakes_are_named():
    with pytest.raises(mj.InputError, match="Pass ways= to classify"):
        REGRESSION.init(KEY, random_episode())
    with pytest.raises(mj.InputError, match="multiple of heads"):
        mj.in_context(mj.PIXELS, width=10, heads=4)
    with pytest.raises(mj.InputError, match="Only a classifier takes norm"):
        mj.in_context(mj.PIXELS, norm="running")
    episode = random_episode(ways=5)._replace(classes=jnp.arange(5))
    with pytest.raises(mj.InputError, match="5 ways, but the learner was built for 4"):
        jax.eval_shape(lambda: CLASSIFIER.loss(CLASSIFIER.init(KEY, episode), episode, KEY))
