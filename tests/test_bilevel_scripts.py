"""The learners of the bilevel papers' scripts, their parts, and the guide that stands beside higher."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, assert_matches_finite_differences, meta_gradient, python, smooth_net
from tests.test_docs import PAGES
from tests.test_experiments import script

SOFTMAX = mj.Model(lambda key, x: jax.random.normal(key, (x.shape[1], 3)), lambda w, x: x @ w)


def batch(count, seed):
    return mj.Batch(np.random.default_rng(seed).normal(size=(count, 4)), np.arange(count) % 3)


def slopes(weights, batch):
    """Each example's gradient, in a softmax regression."""
    return batch.x[:, :, None] * (jax.nn.softmax(batch.x @ weights) - np.eye(3)[batch.y])[:, None]


def test_an_example_counts_as_much_as_its_gradient_agrees_with_the_trusted_one(float64):
    train, trusted, reweighting = batch(12, 0), batch(3, 1), script("reweighting")["reweighting"]
    weights = SOFTMAX.init(KEY, train.x)
    each = slopes(weights, train)
    agreement = np.maximum(0, (each * slopes(weights, trusted).mean(0)).sum((1, 2)))
    assert 0 < np.count_nonzero(agreement) < 12
    expected = np.tensordot(agreement / agreement.sum(), each, 1)
    assert_close(meta_gradient(reweighting(SOFTMAX, trusted), weights, train), expected, 1e-9, 1e-10)
    assert_close(meta_gradient(reweighting(SOFTMAX, None), weights, train), each.mean(0), 1e-9, 1e-10)
    useless = train._replace(x=0 * train.x)
    assert not meta_gradient(reweighting(SOFTMAX, trusted), weights, useless).any()


@pytest.mark.parametrize(("pictures", "soft"), [(3, False), (2, True)])
def test_distillation_has_the_true_gradient_and_separates_the_classes(pictures, soft, float64):
    learner, trained = script("distillation")["distillation"](smooth_net(), KEY, 3, pictures, soft=soft, rate=0.5)
    real = batch(300, 0)
    real = real._replace(x=0.3 * real.x + 2 * np.eye(4)[real.y])
    assert_matches_finite_differences(learner, real)
    run = mj.train(learner, mj.data.minibatches(real, 32), optax.adam(0.05), 150, 1, devices=1)
    assert ("y" in run.params) == soft
    assert mj.losses.accuracy(trained(run.params, real.x), real.y) > 0.95


def test_minibatches_keep_rows_together_reach_every_row_and_know_their_data():
    examples = {"x": np.arange(7.0), "twice": 2 * jnp.arange(7)}
    tasks = mj.data.minibatches(examples, 100)
    drawn = tasks.sample(KEY)
    assert_close(drawn["twice"], 2 * drawn["x"])
    assert set(drawn["x"].tolist()) == set(range(7))
    assert tasks.fingerprint != mj.data.minibatches({**examples, "x": np.ones(7)}, 100).fingerprint
    with pytest.raises(mj.InputError, match="one row for each"):
        mj.data.minibatches({**examples, "x": np.ones(6)}, 2)


@pytest.mark.parametrize("pool", ["max", "mean"])
def test_lenet_has_the_usual_number_of_weights(pool):
    weights = jax.eval_shape(mj.as_network(mj.models.LeNet(pool=pool)).init, KEY, jnp.zeros((1, 28, 28, 1)))
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 61_706


def test_the_guides_meta_gradient_is_highers():
    pytest.importorskip("higher")
    page = PAGES["docs/guides/from-pytorch.md"].read_text(encoding="utf-8")
    data, by_higher, _, ours, *_ = re.findall(r"```py(?:thon)?\n(.*?)```", page, re.DOTALL)
    compared = """
def as_flax(read):
    layers = {"dense0": net[0], "head": net[2]}
    return {name: {"kernel": read(each.weight).T, "bias": read(each.bias)} for name, each in layers.items()}

grads, _ = mj.meta_grad(learner)(as_flax(lambda p: p.detach().numpy()), episodes, key)
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), grads, as_flax(lambda p: p.grad.numpy()))
"""
    python("-c", "\n".join([data, "import torch; torch.manual_seed(0)", by_higher, ours, compared]))
