"""Low-rank adapters, and weights that are not trained."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.core import tracing
from tests.helpers import (
    KEY,
    assert_close,
    assert_identical,
    blobs,
    distance,
    meta_gradient,
    random_episode,
    smooth_net,
    stack,
)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        return nn.tanh(nn.Dense(8)(h)), None


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, ids):
        words = nn.Embed(9, 8, name="words")
        h = nn.Conv(8, (3,), name="conv")(words(ids))
        h = nn.remat(nn.MultiHeadDotProductAttention)(2, name="attention")(h)
        h, _ = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=2)(name="stack")(h, None)
        return words.attend(h.mean(1))


def words(seed):
    ids = jax.random.randint(jax.random.key(seed), (11, 5), 0, 9)
    return mj.Batch(ids, ids[:, 0])


WORDS = mj.Episode(words(0), words(1))


def test_every_change_has_its_rank_as_a_map_from_inputs_to_outputs():
    learner = mj.maml(Mixed(), inner=optax.sgd(1.0), steps=4, adapt=mj.adapters.low_rank(2))
    params = jax.jit(learner.init)(KEY, WORDS)
    change = optax.tree.sub(jax.jit(learner.adapt)(params, WORDS.support, KEY).weights, params["weights"])
    maps = [change["attention"][name]["kernel"].reshape(8, 8) for name in ("query", "key", "value", "out")]
    maps += [
        change["words"]["embedding"],
        change["conv"]["kernel"].reshape(24, 8),
        *change["stack"]["Dense_0"]["kernel"],
    ]
    assert [np.linalg.matrix_rank(each, tol=1e-6) for each in maps] == [2] * 8
    assert all(
        not leaf.any()
        for path, leaf in zip(mj.adapters.paths(change), jax.tree.leaves(change), strict=True)
        if "bias" in path
    )


def test_the_factored_model_is_the_merged_one_but_forms_no_matrix():
    network = mj.models.with_adapters(Mixed(), mj.adapters.low_rank(2, scale=0.3))
    weights, x = jax.jit(network.init)(KEY, WORDS.support.x), WORDS.support.x
    factors = optax.tree.random_like(KEY, weights["adapters"])

    def by_hand(factors):
        def merged(w, f):
            return w if f is None else w + 0.3 * (f["a"] @ f["b"]).reshape(w.shape)

        return Mixed().apply({"params": jax.tree.map(merged, weights["base"], factors)}, x)

    def ours(factors):
        return network.apply({**weights, "adapters": factors}, x)[0]

    assert_close(
        *(
            jax.jit(jax.value_and_grad(lambda f, apply=apply: jnp.sin(apply(f)).sum()))(factors)
            for apply in (ours, by_hand)
        ),
        1e-3,
        1e-4,
    )
    added = [
        e.outvars[0].aval.shape
        for e in tracing.equations(jax.make_jaxpr(ours)(factors).jaxpr)
        if e.primitive.name == "add"
    ]
    assert not {w.shape for w in jax.tree.leaves(weights["base"]) if w.ndim > 1} & set(added)


def test_adapters_read_equinoxs_layout():
    model, episode = eqx.nn.Linear(6, 3, key=KEY), random_episode()
    factors = mj.maml(model, adapt=mj.adapters.low_rank(2)).init(KEY, episode)["adapters"].weight
    assert (factors["a"].shape, factors["b"].shape) == ((6, 2), (2, 3))
    assert mj.maml(model, adapt=mj.adapters.scale_and_shift()).init(KEY, episode)["adapters"].weight.shape == (3, 1)


@pytest.mark.parametrize("method", [mj.protonet, mj.ridge, lambda model, **learn: mj.simple_shot(model, 30, **learn)])
def test_a_metric_learner_can_train_its_adapters_alone(method):
    learner = method(mj.models.with_adapters(smooth_net(None), mj.adapters.low_rank(2)), learn="adapters")
    tasks = mj.data.episodes(blobs().train, 3)
    start = learner.init(KEY, tasks.sample(KEY))
    end = mj.train(learner, tasks, optax.adamw(0.1, weight_decay=0.5), 2, 2, params=start, devices=1).params
    assert_identical(end["embedding"]["base"], start["embedding"]["base"])
    assert distance(end["embedding"]["adapters"], start["embedding"]["adapters"]) > 0
    assert optax.tree.norm(meta_gradient(learner, start, tasks.sample(KEY))["embedding"]["base"]) == 0


LARGE = mj.maml(mj.models.MLP(3, (1_000,) * 4), steps=3, adapt=mj.adapters.low_rank(4), learn=None)


def test_tasks_share_a_large_base():
    episodes = stack([random_episode()] * 8)
    trainer = mj.trainer(LARGE, [random_episode()], optax.adam(1e-3), 8, devices=1, micro_batch=8)
    progress = jax.eval_shape(trainer.init, KEY)
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(progress.frozen))
        > 3e6
        > 30 * sum(leaf.size for leaf in jax.tree.leaves(progress.opt_state))
    )
    assert jax.jit(trainer.step).lower(progress, episodes).compile().memory_analysis().temp_size_in_bytes < 50e6


def test_frozen_weights_are_stored_once_and_come_back(tmp_path):
    def train(steps, folder, **options):
        return mj.train(LARGE, [random_episode()], optax.adam(1e-2), steps, 1, folder=folder, devices=1, **options)

    params = LARGE.init(jax.random.key(9), random_episode())
    train(1, tmp_path, params=params)
    assert_identical(train(2, tmp_path).params, train(2, None, params=params).params)
    assert (tmp_path / "checkpoints" / "2.safetensors").stat().st_size < (
        tmp_path / "frozen.safetensors"
    ).stat().st_size / 10


def test_an_optimizers_labels_still_fit_the_whole_tree():
    labels = {"dense0": "slow", "head": {"kernel": "fast", "bias": "slow"}}
    optimizer = optax.partition({"slow": optax.set_to_zero(), "fast": optax.lamb(0.1)}, labels)
    start = mj.maml(smooth_net()).init(KEY, random_episode())
    end = mj.train(mj.maml(smooth_net(), learn="head"), [random_episode()], optimizer, 2, 1, params=start).params
    assert [distance(a, b) > 0 for a, b in zip(jax.tree.leaves(end), jax.tree.leaves(start), strict=True)] == [
        0,
        0,
        0,
        1,
    ]
