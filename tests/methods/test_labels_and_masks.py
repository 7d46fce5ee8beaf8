"""The user's loss sees the model's own outputs for the whole batch, and padding changes nothing."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.core import masking, tracing
from tests.helpers import KEY, assert_close, blobs, maml_by_hand, meta_gradient, padded, random_episode, smooth_net

each_token = optax.softmax_cross_entropy_with_integer_labels
WEIGHTS = jnp.array([1.0, 1.0, 9.0])
LOSSES = {
    "mean": lambda logits, y: each_token(logits, y).mean(),
    "each": each_token,
    "indexed": lambda logits, y: -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean(),
    "sum": lambda logits, y: each_token(logits, y).sum(),
    "class weights": lambda logits, y: (WEIGHTS[y] * each_token(logits, y)).sum() / WEIGHTS[y].sum(),
    "each, normalised": lambda logits, y: WEIGHTS[y] * each_token(logits, y) / WEIGHTS[y].sum(),
    "root": lambda logits, y: jnp.sqrt(each_token(logits, y).mean()),
    "worst": lambda logits, y: each_token(logits, y).max(),
    "pairs": lambda logits, y: jnp.square(logits @ logits.T - (y[:, None] == y)).mean(),
    "running": lambda logits, y: jnp.cumsum(each_token(logits, y)).mean(),
    "by mask": lambda logits, y, mask=None: jnp.sqrt(each_token(logits, y).mean(where=mask)),
}
LANGUAGE = nn.Sequential([nn.Embed(50, 8), nn.Dense(50)])


def sentences(mask=False):
    def batch(key):
        words = jax.random.randint(key, (3, 6), 0, 50)
        return mj.Batch(words[:, :-1], words[:, 1:], jnp.arange(5) < jnp.array([[5], [2], [3]]) if mask else None)

    return mj.Episode(*map(batch, jax.random.split(KEY)))


@pytest.mark.parametrize("loss", [LOSSES["mean"], mj.losses.cross_entropy])
def test_a_fixed_vocabulary_is_never_hidden(loss):
    learner, episode = mj.maml(LANGUAGE, loss, optax.sgd(0.1)), sentences()
    params = learner.init(KEY, episode)
    value, grads = maml_by_hand(lambda w, x: LANGUAGE.apply({"params": w}, x), LOSSES["mean"], params, episode)
    assert_close((learner.loss(params, episode, KEY)[0], meta_gradient(learner, params, episode)), (value, grads))
    assert_close(
        loss(learner.predict(learner.adapt(params, episode.support, KEY), episode.query.x), episode.query.y), value
    )


def test_only_the_support_set_says_which_of_an_episodes_classes_exist():
    learner, (support, query, _) = mj.maml(smooth_net(), LOSSES["mean"]), random_episode()
    params = learner.init(KEY, random_episode())
    two = jax.tree.map(lambda a: a[:2], support)
    assert learner.loss(params, mj.Episode(two, query), KEY)[0] > 1e8  # a query's label does not unhide its class
    assert learner.loss(params, mj.Episode(mj.Batch(*two), mj.Batch(*query)), KEY)[0] < 5


def test_a_grouped_sampler_asks_nothing_of_a_class_that_it_could_not_teach():
    classes = mj.data.from_arrays(np.arange(8.0)[:, None], np.arange(8) // 2, groups=np.arange(8) % 2).all
    support, query, _ = jax.vmap(mj.data.episodes(classes, 4).sample)(jax.random.split(KEY, 20))
    taught, asked = ((jax.nn.one_hot(batch.y, 4) * batch.mask[..., None]).any(1) for batch in (support, query))
    assert not taught.all()
    assert not (asked & ~taught).any()


def test_ways_survive_what_is_done_to_a_batch():
    batch = mj.Batch(np.ones(2), np.arange(2), ways=7)
    copies = [jax.jit(lambda b: b)(batch), batch._replace(x=1), type(batch)(*batch), pickle.loads(pickle.dumps(batch))]
    assert [copy.ways for copy in copies] == [7] * 4
    assert mj.Batch(1, 2).ways is None


@pytest.mark.parametrize("name", LOSSES)
@given(st.lists(st.booleans(), min_size=7, max_size=7).filter(any))
def test_any_loss_has_its_value_and_gradient_on_the_real_rows(name, real):
    logits, y, real = jax.random.normal(KEY, (7, 3)), jnp.arange(7) % 3, np.array(real)
    expected = jax.value_and_grad(lambda logits: LOSSES[name](logits[real], y[real]).mean())(logits)
    assert_close(masked_value_and_gradient(logits, mj.Batch(logits, y, real), name), expected)


@jax.jit(static_argnums=2)
def masked_value_and_gradient(logits, batch, name):
    return jax.value_and_grad(lambda logits: mj.losses.over_batch(LOSSES[name], logits, batch))(logits)


@pytest.mark.parametrize("name", LOSSES)
def test_many_padded_rows_need_a_plain_mean_or_a_mask_argument(name):
    rows = masking.MOST_ROWS + 1
    logits, batch = jax.random.normal(KEY, (rows, 3)), mj.Batch(None, jnp.arange(rows) % 3, jnp.arange(rows) < 9)
    if name in ("mean", "each", "indexed", "by mask"):
        assert_close(mj.losses.over_batch(LOSSES[name], logits, batch), LOSSES[name](logits[:9], batch.y[:9]).mean())
    else:
        with pytest.raises(mj.InputError, match=r"loss\(outputs, y, mask\)"):
            mj.losses.over_batch(LOSSES[name], logits, batch)


@pytest.mark.parametrize("loss", [mj.losses.cross_entropy, LOSSES["each"], LOSSES["mean"]])
def test_a_mask_for_each_token(loss):
    learner, episode = mj.maml(LANGUAGE, loss, optax.sgd(0.1)), sentences(mask=True)
    params = learner.init(KEY, episode)
    words = mj.Episode(*(mj.Batch(x[mask], y[mask]) for x, y, mask in episode[:2]))
    _, expected = maml_by_hand(lambda w, x: LANGUAGE.apply({"params": w}, x), LOSSES["mean"], params, words)
    void = mj.Episode(*(batch._replace(y=jnp.where(batch.mask, batch.y, -100)) for batch in episode[:2]))
    assert_close(meta_gradient(learner, params, void), expected)
    in_batches = mj.maml(LANGUAGE, loss, batch_size=2, steps=2)
    assert_close(meta_gradient(in_batches, params, void), meta_gradient(in_batches, params, episode))


def test_a_token_mask_with_a_loss_that_weighs_sentences_is_refused():
    def by_sentence(logits, y):
        return jnp.sqrt(each_token(logits, y).mean(1))

    with pytest.raises(mj.InputError, match=r"loss\(outputs, y, mask\)"):
        mj.losses.over_batch(by_sentence, jnp.ones((3, 5, 50)), sentences(mask=True).query)


def test_padding_is_not_shown_as_zeros_to_a_model_or_loss_that_divides():
    model = mj.Model(lambda key, x: jnp.ones(6), lambda w, x: x @ w / jnp.linalg.norm(x * w, axis=1))
    learner = mj.maml(model, lambda outputs, y: jnp.abs(outputs / y - 1), optax.sgd(0.1))
    episode = mj.Episode(*(mj.Batch(x, 1.0 + y) for x, y, _ in random_episode()[:2]))
    with_padding = mj.Episode(padded(episode.support), padded(episode.query))
    assert_close(meta_gradient(learner, jnp.ones(6), with_padding), meta_gradient(learner, jnp.ones(6), episode))


def test_a_loss_may_report_further_metrics():
    learner = mj.maml(smooth_net(), lambda logits, y: (LOSSES["mean"](logits, y), {"labels": y.mean()}))
    run = mj.train(learner, mj.data.episodes(blobs().train, 3), optax.sgd(0.1), 2, 2, devices=1)
    assert (run.history[-1]["labels"], "accuracy" in run.history[-1]) == (1, True)


def soft_k_means(params, centres, queries, mask=True):
    shares = jax.nn.softmax(-jnp.square(queries[:, None] - centres).sum(-1)) * jnp.reshape(mask, (-1, 1))
    moved = (centres + shares.T @ queries) / (1 + shares.sum(0))[:, None]
    return -jnp.square(queries[:, None] - moved).sum(-1)


def test_a_head_that_looks_at_all_the_queries_declares_it_and_gets_their_mask():
    head, episode = mj.Head(lambda _, z, labels: labels.T @ z / 2, soft_k_means), random_episode()
    params = {"embedding": {}, "head": {}}
    with pytest.raises(mj.InputError, match="transductive=True"):
        mj.evaluate(mj.metric_based(mj.PIXELS, head), params, [episode])
    learner = mj.metric_based(mj.PIXELS, head._replace(transductive=True))
    with_padding = episode._replace(query=padded(episode.query))
    assert_close(learner.loss(params, with_padding, KEY), learner.loss(params, episode, KEY))
    score = mj.evaluate(learner, params, [with_padding])
    assert (score.transductive, score.mean) == (True, mj.evaluate(learner, params, [episode]).mean)
    inductive = head._replace(logits=lambda _, centres, queries: queries @ centres.T)
    assert not mj.evaluate(mj.metric_based(mj.PIXELS, inductive), params, [episode]).transductive


def test_a_metric_learner_has_one_shape_with_and_without_jit():
    learner, support = mj.protonet(mj.PIXELS), mj.data.episodes(blobs().train, 5, 5).sample(KEY).support

    def outputs(support):
        return learner.predict(learner.adapt({"embedding": {}, "head": {}}, support, KEY), support.x[:2])

    for batch, width in ((support, 5), (mj.Batch(*support), 25)):
        assert outputs(batch).shape == jax.jit(outputs)(batch).shape == (2, width)
    x, y = jnp.ones((20_000, 2)), jnp.arange(20_000) % 2
    equations = tracing.equations(jax.make_jaxpr(outputs)(mj.Batch(x, y, ways=2)).jaxpr)
    assert max(result.aval.size for equation in equations for result in equation.outvars) == x.size
    with pytest.raises(mj.InputError, match="ways="):
        outputs(mj.Batch(x, y))
