import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, assert_identical, blobs, distance, random_episode, smooth_net, stack

EMBEDDING = smooth_net(None, batch_norm=True)


def test_scale_and_shift_is_the_papers_layer_and_starts_as_the_identity():
    x = jax.random.normal(KEY, (2, 16, 16, 3))
    plain = mj.as_network(mj.models.ResNet12(2, (4, 5)))
    network = mj.models.with_adapters(plain, mj.adapters.scale_and_shift(["block1/conv0", "head"]))
    weights = jax.jit(network.init)(KEY, x)
    assert_close(jax.jit(network.apply)(weights, x), jax.jit(plain.apply)(weights["base"], x))

    fast = optax.tree.random_like(KEY, weights["adapters"])
    conv, head, by_hand = fast["block1"]["conv0"], fast["head"], jax.tree.map(np.array, weights["base"])
    assert (conv["kernel"].shape, head["kernel"].shape) == ((4, 5), (2,))
    for layer, change in ((by_hand["block1"]["conv0"], conv), (by_hand["head"], head)):
        layer["kernel"] *= change["kernel"]
        layer["bias"] += change["bias"]
    assert_close(jax.jit(network.apply)({**weights, "adapters": fast}, x), jax.jit(plain.apply)(by_hand, x))


@pytest.mark.parametrize("side", [16, 17])  # the first block is fused at an even side
def test_a_kernel_has_a_scale_for_each_pair_of_channels_however_it_is_applied(side):
    network = mj.models.with_adapters(mj.models.Conv4(None, 5), mj.adapters.scale_and_shift())
    scales = jax.eval_shape(network.init, KEY, jnp.ones((2, side, side, 3)))["adapters"]
    assert [block["kernel"].shape for block in scales.values()] == [(3, 5), (5, 5), (5, 5), (5, 5)]


@pytest.mark.parametrize("learn", [mj.adapters.scale_and_shift(), "all"])
def test_pretrained_weights_stay_bit_identical_even_under_weight_decay(learn):
    tasks = mj.data.hard_tasks(mj.data.episodes(blobs().train, 3, 2, 2), 2, 2)
    weights = mj.as_network(EMBEDDING).init(jax.random.key(7), jnp.zeros((1, 6)))
    learner = mj.meta_transfer(mj.models.starting_from(EMBEDDING, weights), 3, steps=2, learn=learn)
    run = mj.train(learner, tasks, optax.adamw(0.01, weight_decay=0.5), 6, 2, devices=1)
    assert_identical(run.params["embedding"]["base"], weights)
    episode = tasks.sample(KEY)
    assert distance(run.params["embedding"], learner.init(KEY, episode)["embedding"]) > 0.01
    assert_identical(learner.adapt(run.params, episode.support, KEY).weights["embedding"], run.params["embedding"])
    assert "worst_label" not in run.history[-1]


@pytest.mark.parametrize("head_per_task", [False, True])
def test_pretraining_is_a_classifier_of_the_data_sets_classes(head_per_task):
    episode = random_episode()._replace(classes=jnp.array([7, 2, 4]))
    learner = mj.pretraining(mj.protonet(mj.PIXELS, norm="running"), mj.PIXELS, 9, head_per_task=head_per_task)
    params = learner.init(KEY, episode)
    x, y = (np.concatenate(pair) for pair in zip(episode.support[:2], episode.query[:2], strict=True))
    scores = np.exp(x @ np.asarray(params["classes"]).T)
    total = scores[:, [7, 2, 4]].sum(1) if head_per_task else scores.sum(1)
    expected = -np.log(scores[np.arange(len(y)), np.array([7, 2, 4])[y]] / total).mean()
    assert_close(learner.loss(params, episode, KEY)[0], expected)
    assert jnp.isnan(learner.loss(params, episode._replace(classes=jnp.array([9, 2, 4])), KEY)[0])
    with pytest.raises(mj.InputError, match=r"episode\.classes"):
        learner.loss(params, random_episode(), KEY)


def test_simple_shot_centres_on_the_training_mean_and_normalises():
    data, learner = blobs(), mj.simple_shot(mj.PIXELS, 30, scale=1.0)
    run = mj.train(learner, mj.data.episodes(data.train, len(data.train), 6, 6), optax.sgd(0.0), 150, 1, devices=1)
    support, query, _ = random_episode()
    z, q = (np.asarray(x) - data.train.x.mean(0) for x in (support.x, query.x))
    z, q = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (z, q))
    expected = -np.square(q[:, None] - z.reshape(2, 3, -1).mean(0)).sum(-1)
    assert_close(learner.predict(learner.adapt(run.params, support, KEY, state=run.state), query.x), expected)


@pytest.mark.parametrize("same_examples", [False, True])
def test_hard_steps_draw_the_classes_that_failed(same_examples):
    plain = mj.data.episodes(blobs(classes=100).train, 3, 2, 2)
    tasks = mj.data.hard_tasks(plain, ordinary_steps=1, hard_steps=2, memory=4, same_examples=same_examples)
    draw = jax.jit(jax.vmap(tasks.sample, (0, None)))
    ordinary = draw(jax.random.split(KEY, 4), tasks.init_state())
    assert_identical(ordinary, jax.vmap(plain.sample)(jax.random.split(KEY, 4)))
    worst = jnp.array([0, 2, 1, 1])
    state = tasks.update(tasks.init_state(), ordinary, {"worst_label": worst})
    failed = {int(ordinary.classes[i, label]): i for i, label in enumerate(worst)}
    assert len(failed) == 4

    def rows(episodes, i, class_id):
        label = list(episodes.classes[i]).index(class_id)
        return [{tuple(np.asarray(row)) for row in batch.x[i][batch.y[i] == label]} for batch in episodes[:2]]

    hard = draw(jax.random.split(jax.random.key(1), 12), state)
    assert set(hard.classes[:, 0].tolist()) == set(hard.classes.ravel().tolist()) == set(failed)
    assert all(len(set(classes)) == 3 for classes in hard.classes.tolist())
    repeated = [rows(hard, i, c) == rows(ordinary, failed[c], c) for i in range(3) for c in hard.classes[i].tolist()]
    assert all(repeated) if same_examples else not any(repeated)
    assert_identical(tasks.update(state, hard, {"worst_label": jnp.zeros(12, int)})["failures"], state["failures"])


def test_too_few_failed_classes_are_filled_up_with_others():
    tasks = mj.data.hard_tasks(mj.data.episodes(blobs().train, 3), ordinary_steps=1)
    first = stack([tasks.sample(KEY)] * 2)
    state = tasks.update(tasks.init_state(), first, {"worst_label": jnp.array([1, 1])})
    for classes in jax.vmap(tasks.sample, (0, None))(jax.random.split(KEY, 30), state).classes.tolist():
        assert len(set(classes)) == 3
        assert first.classes[0, 1] in classes


def test_the_worst_label_is_the_one_with_the_fewest_right_answers():
    x, y = jnp.array([[0.0], [10.0], [20.0]]), jnp.arange(3)
    query = mj.Batch(jnp.array([[0.0], [1.0], [19.0], [18.0], [20.0], [0.0]]), y.repeat(2))
    learner = mj.data.hard_tasks(mj.data.episodes(blobs().train, 3)).watch(mj.protonet(mj.PIXELS))
    episode = mj.Episode(mj.Batch(x, y), query)
    assert learner.loss(learner.init(KEY, episode), episode, KEY)[1].metrics["worst_label"] == 1
