"""Each head against its equations in plain NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, blobs, distance, meta_gradient, random_episode, smooth_net

EPISODE = random_episode(seed=3)
Z, Y, QUERIES = (np.asarray(a, float) for a in (EPISODE.support.x, np.eye(3)[EPISODE.support.y], EPISODE.query.x))


def outputs(learner, params=None, support=EPISODE.support):
    params = learner.init(KEY, EPISODE) if params is None else params
    return learner.predict(learner.adapt(params, support, KEY), EPISODE.query.x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_protonet_and_proto_maml_before_its_first_step():
    centres = np.stack([Z[Y[:, k] == 1].mean(0) for k in range(3)])
    logits = -np.square(QUERIES[:, None] - centres).sum(-1)
    assert_close(outputs(mj.protonet(mj.PIXELS)), logits)
    assert_close(jax.nn.softmax(outputs(mj.proto_maml(mj.PIXELS, steps=0))), softmax(logits))
    ours, theirs = mj.proto_maml(smooth_net(None), steps=0), mj.protonet(smooth_net(None))
    params = theirs.init(KEY, EPISODE)
    assert_close(meta_gradient(ours, params["embedding"], EPISODE), meta_gradient(theirs, params, EPISODE)["embedding"])


def test_ridge_equals_the_primal_solution():
    x, queries = (np.c_[a, np.ones(len(a))] for a in (Z, QUERIES))
    weights = np.linalg.solve(x.T @ x + 2 * np.eye(7), x.T @ Y)
    assert_close(outputs(mj.ridge(mj.PIXELS, penalty=2.0, scale=3.0)), 3 * queries @ weights)


def test_matching_attends_over_examples_with_soft_labels():
    soft = softmax(3 * Y)
    predicted = outputs(mj.matching(mj.PIXELS, scale=4.0), support=mj.Batch(Z, soft))
    assert_close(np.exp(predicted), softmax(4 * unit(QUERIES) @ unit(Z).T) @ soft)


def test_full_context_embeddings():
    learner = mj.matching(mj.PIXELS, scale=4.0, full_context=True, reads=2)
    params = learner.init(KEY, EPISODE)

    def lstm(name, inputs, memory):
        weights = params["head"][name]
        i, f, o, g = np.asarray(weights["kernel"]) @ np.concatenate(inputs) + np.asarray(weights["bias"])[..., 0]
        memory = memory / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        return np.tanh(memory) / (1 + np.exp(-o)), memory

    support = Z.copy()
    for name, order in {"forward": range(6), "backward": reversed(range(6))}.items():
        h = memory = np.zeros(6)
        for i in order:
            h, memory = lstm(name, [Z[i], h], memory)
            support[i] += h
    expected = []
    for query in QUERIES:
        h, memory = query, np.zeros(6)
        for _ in range(2):
            h, memory = lstm("reader", [query, h, softmax(support @ h) @ support], memory)
            h = h + query
        expected.append(softmax(4 * unit(support) @ unit(h)) @ Y)
    assert_close(np.exp(outputs(learner, params)), np.array(expected))
    assert all((leaf != 0).all() for leaf in jax.tree.leaves(meta_gradient(learner, params, EPISODE)))


def test_fine_tuning_lowers_the_support_loss():
    plain, tuned = (mj.matching(smooth_net(None), scale=2.0, fine_tune=tune) for tune in (None, optax.sgd(0.1)))
    params, (x, y, _) = plain.init(KEY, EPISODE), EPISODE.support
    before, after = (
        mj.losses.cross_entropy(m.predict(m.adapt(params, EPISODE.support, KEY), x), y) for m in (plain, tuned)
    )
    assert after < 0.95 * before


@pytest.mark.parametrize("loss", ["verification", "contrastive", "triplet"])
def test_pair_losses(loss):
    learner = mj.siamese(mj.PIXELS, loss)
    params = learner.init(KEY, EPISODE)
    z, y = np.r_[Z, QUERIES], np.r_[EPISODE.support.y, EPISODE.query.y]
    d = np.linalg.norm(unit(z)[:, None] - unit(z), axis=-1)
    same, different = (
        [(i, j) for i, j in itertools.permutations(range(12), 2) if (y[i] == y[j]) == kind] for kind in (True, False)
    )
    if loss == "verification":
        p = 1 / (1 + np.exp(np.abs(z[:, None] - z) @ np.array(params["head"]["alpha"]) - float(params["head"]["bias"])))
        expected = -(np.mean([np.log(p[ij]) for ij in same]) + np.mean([np.log(1 - p[ij]) for ij in different])) / 2
    elif loss == "contrastive":
        expected = (np.mean([d[ij] ** 2 for ij in same]) + np.mean([max(0, 1 - d[ij]) ** 2 for ij in different])) / 2
    else:
        negatives = [d[a, y != y[a]] for a, _ in same]
        chosen = [min(n[n > d[ap]], default=n.max()) for n, ap in zip(negatives, same, strict=True)]
        expected = np.mean([max(0, d[ap] ** 2 - n**2 + 0.2) for ap, n in zip(same, chosen, strict=True)])
    assert_close(learner.loss(params, EPISODE, KEY)[0], expected)


@pytest.mark.parametrize("method", [mj.siamese, mj.matching, mj.protonet, lambda m: mj.siamese(m, "contrastive")])
def test_a_collapsed_embedding_scores_chance_with_a_finite_gradient(method):
    learner = method(mj.Model(lambda key, x: 0.0, lambda w, x: w * x))
    params = learner.init(KEY, EPISODE)
    assert mj.evaluate(learner, params, mj.data.episodes(blobs().test, 4), 5).mean == pytest.approx(0.25)
    assert jnp.isfinite(optax.tree.norm(meta_gradient(learner, params, EPISODE)))


def test_the_verifier_finds_the_threshold_between_two_kinds_of_pair():
    x = (10 * np.arange(8).repeat(4) + np.tile([0, 0.1, 0.2, 0.3], 8))[:, None]
    tasks = mj.data.episodes(mj.data.from_arrays(x, np.arange(8).repeat(4)).all, 4)
    learner = mj.siamese(mj.PIXELS)
    verifier = mj.verifier(learner, learner.init(KEY, tasks.sample(KEY)), tasks, episodes=30)
    a, b = np.array([[1.0], [1.0]]), np.array([[5.5], [6.5]])
    assert_close(verifier.similarity(a, b), 6 - 16 * np.array([4.5, 5.5]))
    assert (verifier.same(a, b).tolist(), verifier.accuracy) == ([True, False], 1)

    normalised = mj.siamese(smooth_net(None, batch_norm=True))
    with pytest.raises(mj.InputError, match="running"):
        mj.verifier(normalised, normalised.init(KEY, tasks.sample(KEY)), tasks)


@pytest.mark.parametrize(("norm", "once"), [("running", True), ("support", False)])
def test_evaluation_embeds_each_image_once_where_that_gives_the_same_answer(norm, once):
    images = np.random.default_rng(0).integers(0, 256, (24, 3, 3, 1), np.uint8)
    tasks = mj.data.episodes(mj.data.from_arrays(images, np.arange(24) % 4).all.rotated(), 3, 2, 2)
    network, seen = mj.as_network(smooth_net(None, batch_norm=True)), []

    def apply(weights, x, **modes):
        z, statistics = network.apply(weights, x, **modes)
        return jax.pure_callback(
            lambda z: seen.append(len(z)) or z, jax.ShapeDtypeStruct(z.shape, z.dtype), z
        ), statistics

    learner = mj.protonet(mj.Network(network.init, apply), norm=norm)
    params = learner.init(KEY, tasks.sample(KEY))
    state = learner.init_state and learner.init_state(params, tasks.sample(KEY))
    seen.clear()
    score = mj.evaluate(learner, params, tasks, 50, state=state, devices=1, micro_batch=1)
    assert sum(seen) == (24 * 4 if once else 50 * 12)
    slow = mj.evaluate(
        mj.Learner(adapt=learner.adapt, predict=learner.predict),
        params,
        tasks,
        50,
        state=state,
        devices=1,
        micro_batch=1,
    )
    assert distance(score.values, slow.values) == 0


def test_too_few_outputs_are_named():
    learner = mj.protonet(mj.PIXELS, ways=3)
    with pytest.raises(mj.InputError, match="4 ways"):
        mj.evaluate(learner, learner.init(KEY, EPISODE), mj.data.episodes(blobs().test, 4), 5)


def test_tempering_divides_squared_distances_by_the_root_of_the_width():
    learner, episode = mj.protonet(mj.models.tempered(mj.PIXELS)), random_episode((16,), shots=1)
    logits = learner.predict(learner.adapt(learner.init(KEY, episode), episode.support, KEY), episode.query.x)
    assert_close(logits, -np.square(episode.query.x[:, None] - episode.support.x).sum(-1) / 4)


@pytest.mark.parametrize("method", ["protonet", "proto-maml"])
def test_the_default_for_photographs_starts_near_chance(method):
    spec = mj.recipes.resolve(method, "glyphs", ways=3, **mj.recipes.METHODS[method].defaults["photos"])
    episode = random_episode((64, 64, 3), shots=1, queries=1)

    def first_loss(**changes):
        learner = spec.changed(changes).learner()
        return jax.jit(lambda: learner.loss(learner.init(KEY, episode), episode, KEY)[0])()

    assert first_loss() < 3 < first_loss(tempered=False)  # chance is log 3


def test_a_verifier_does_not_pass_over_a_replaced_function():
    learner, tasks = mj.protonet(mj.PIXELS), mj.data.episodes(blobs().val)
    for changed in (learner._replace(predict=lambda *_: 0), mj.augment.enlarged(learner, lambda key, x: x)):
        with pytest.raises(mj.InputError, match="does not compare plain embeddings"):
            mj.verifier(changed, learner.init(KEY, EPISODE), tasks)
