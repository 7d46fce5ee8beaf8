import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, blobs, smooth_net

TASKS = mj.data.episodes(blobs().test, ways=3, shots=2, queries=3)


def answering(predict):
    return mj.Learner(adapt=lambda params, support, key: support, predict=predict)


def test_episode_i_depends_only_on_the_key_and_i():
    learner = mj.maml(smooth_net(batch_norm=True))
    params = learner.init(KEY, TASKS.sample(KEY))
    many = mj.evaluate(learner, params, TASKS, 205, KEY).values
    assert len(many) == 205
    assert_close(mj.evaluate(learner, params, TASKS, 7, KEY, devices=1, micro_batch=1).values, many[:7])
    assert (mj.evaluate(learner, params, TASKS, 7, jax.random.key(1), devices=1).values != many[:7]).any()


def test_the_mean_and_interval_of_a_known_distribution():
    score = mj.evaluate(answering(lambda _, x: 0 * x), None, mj.data.sinusoids(1, 200), 2_000)
    amplitudes = np.linspace(0.1, 5, 10_000)
    assert score.metric == "mse"
    assert abs(score.mean - np.mean(amplitudes**2 / 2)) < 2 * score.ci95
    assert score.ci95 == pytest.approx(1.96 * np.std(amplitudes**2 / 2) / np.sqrt(2_000), rel=0.05)


@pytest.mark.parametrize("labels", [jnp.arange(9) // 3, jnp.arange(9) % 3])
def test_position_does_not_reveal_the_label(labels):
    score = mj.evaluate(answering(lambda _, x: jax.nn.one_hot(labels, 3)), None, TASKS, 2_000)
    assert abs(score.mean - 1 / 3) < 2 * score.ci95


@pytest.mark.parametrize("replaced", ["adapt", "predict", "score", "test"])
def test_a_replaced_function_is_the_one_that_is_scored(replaced):
    nearest = mj.protonet(mj.PIXELS, ways=3)  # on its own, it would be scored by way of stored embeddings
    blind = {
        "adapt": lambda params, support, key: nearest.adapt(params, support._replace(x=0 * support.x), key),
        "predict": lambda adapted, x: 0 * nearest.predict(adapted, x),
        "score": lambda outputs, query: mj.losses.score(0 * outputs, query),
        "test": lambda *_: {"accuracy": jnp.float32(1 / 3)},
    }
    learner, params = nearest._replace(**{replaced: blind[replaced]}), nearest.init(KEY, TASKS.sample(KEY))
    assert_close(mj.evaluate(learner, params, TASKS, 50).values, np.full(50, 1 / 3))


def test_the_head_alone_scores_embedded_tasks_as_the_learner_scores_the_examples():
    learner = mj.protonet(smooth_net(None), ways=3)
    params = learner.init(KEY, TASKS.sample(KEY))
    embedded = mj.embedded_tasks(learner, params, TASKS)
    x = TASKS.sample(KEY).query.x
    assert_close(embedded.sample(KEY).query.x, smooth_net(None).apply({"params": params["embedding"]}, x))
    slow = mj.evaluate(mj.Learner(adapt=learner.adapt, predict=learner.predict), params, TASKS, 50)
    assert_close(mj.evaluate(learner.head_alone(), params, embedded, 50).minus(slow).values, np.zeros(50))
    width = learner._replace(score=lambda outputs, query: {"width": jnp.float32(query.x.shape[1])})
    assert mj.evaluate(width, params, TASKS, 50).mean == 6  # it reads the examples, so it is given them


def test_nan_is_an_error_and_missing_state_too():
    with pytest.raises(mj.DivergenceError, match="not finite in 5 of 5"):
        mj.evaluate(answering(lambda _, x: x[:, :3] * jnp.nan), None, TASKS, 5)
    with pytest.raises(mj.InputError, match=r"state=run\.state"):
        mj.evaluate(mj.maml(smooth_net(), norm="running"), None, TASKS)
