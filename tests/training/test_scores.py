"""A learner says what it is scored by, and which way is better."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import KEY, assert_close, blobs

WAVES = mj.data.sinusoids(2, 2)


def peaking(score):
    """Its parameter counts the steps, and its outputs are 0 at step 4."""
    return mj.Learner(
        init=lambda key, episode: 0.0,
        adapt=lambda params, support, key: params,
        predict=lambda params, x: jnp.full_like(x, params - 4),
        loss=lambda params, episode, key: (-params, mj.Aux({})),
        score=score,
    )


def best_step(learner, **options):
    validation = {"validation": WAVES, "validate_every": 2, "validation_episodes": 2}
    return mj.train(learner, WAVES, optax.sgd(1.0), 10, 1, devices=1, **validation, **options).best_step


@pytest.mark.parametrize("name", ["psnr", "loss", "accuracy"])
@pytest.mark.parametrize(("higher", "kept"), [(True, 4), (False, 10)])
def test_validation_follows_the_declared_direction_whatever_the_name(name, higher, kept):
    assert best_step(peaking(mj.Metric(name, lambda outputs, y: -(outputs**2), higher_is_better=higher))) == kept


def test_validation_without_a_direction_is_refused_before_training(tmp_path):
    with pytest.raises(mj.InputError, match="whether a higher psnr is better"):
        best_step(peaking(lambda outputs, query: {"psnr": outputs.mean()}), folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("headline", "other"), [("psnr", "mse"), ("return", "before")])
def test_the_declared_figure_is_the_headline(headline, other):
    def measure(outputs, y):
        return {headline: -(outputs**2).mean(), other: outputs.mean()}

    learner = peaking(mj.Metric(headline, measure, higher_is_better=True))
    score = mj.evaluate(learner, 7.0, WAVES, 2)
    assert (score.metric, score.mean, score.details[other].tolist()) == (headline, -9, [3, 3])
    assert best_step(learner) == 4
    with pytest.raises(mj.InputError, match="Declare which figure"):
        mj.evaluate(learner._replace(score=lambda outputs, query: measure(outputs, None)), 7.0, WAVES, 2)


def test_a_new_score_does_not_make_a_learner_inductive():
    learner = mj.maml(mj.models.MLP(), norm="transductive")
    assert learner._replace(score=mj.metrics.MSE).transductive
    assert not learner._replace(transductive=False).transductive


def tokens(mask):
    y = jnp.array([[1, 2, 0], [3, 1, 0]])
    batch = mj.Batch(jnp.where(y == 0, 2, y), y, y != 0 if mask else None)
    return [mj.Episode(batch, batch)]


def skipping_padding(logits, y):
    return (optax.softmax_cross_entropy_with_integer_labels(logits, y) * (y != 0)).sum() / (y != 0).sum()


def test_a_model_that_is_right_on_every_real_token_is_perfect():
    perfect = mj.Model(None, lambda w, x: w * jax.nn.one_hot(x, 4))
    by_mask = mj.evaluate(mj.maml(perfect, steps=0), 30.0, tokens(mask=True))
    by_label = mj.evaluate(
        mj.maml(perfect, skipping_padding, steps=0, score=mj.metrics.accuracy_ignoring(0)), 30.0, tokens(False)
    )
    by_loss = mj.evaluate(mj.maml(perfect, skipping_padding, steps=0), 30.0, tokens(mask=False))
    assert (by_mask.mean, by_label.mean, by_loss.metric) == (1, 1, "loss")
    assert by_loss.mean < 1e-6


@pytest.mark.parametrize("void", [255, -1])
def test_void_pixels_are_left_out(void):
    y = jnp.array([[[0, 1], [1, void]]])
    logits = mj.Model(None, lambda w, x: w * jax.nn.one_hot(x, 2))
    batch = mj.Batch(jnp.array([[[0, 1], [0, 0]]]), y, y != void)
    assert mj.evaluate(mj.maml(logits), 9.0, [mj.Episode(batch, batch)]).mean == pytest.approx(2 / 3)
    assert mj.metrics.accuracy_ignoring(void)(logits.apply(1, batch.x), batch._replace(mask=None)) == {
        "accuracy": pytest.approx(2 / 3)
    }


def test_counts_as_targets_are_scored_by_the_users_loss():
    def gaussian(outputs, y):
        return (y - outputs[:, 0]) ** 2 * jnp.exp(-outputs[:, 1]) + outputs[:, 1]

    batch = mj.Batch(jnp.array([[5.0, 0.0], [1.0, 1.0]]), jnp.array([7, 1]))
    score = mj.evaluate(mj.maml(mj.Model(None, lambda w, x: w * x), gaussian, steps=0), 1.0, [mj.Episode(batch, batch)])
    assert (score.metric, score.mean, score.higher_is_better) == ("loss", 2.5, False)


def test_a_learner_with_no_score_is_not_taken_for_a_classifier():
    batch = mj.Batch(jnp.ones((2, 2)), jnp.array([7, 1]))
    with pytest.raises(mj.InputError, match="declare its score"):
        mj.evaluate(mj.Learner(adapt=lambda *_: 0, predict=lambda _, x: x), None, [mj.Episode(batch, batch)])


@pytest.mark.parametrize(("scale", "shown"), [(1.0, "mse 2.000 ± 1.960"), (1e-6, "mse 0.00000200 ± 0.00000196")])
def test_small_scores_keep_their_digits(scale, shown):
    assert str(mj.Score("mse", scale * np.array([1.0, 3.0]))).startswith(shown)


def test_only_scores_of_the_same_episodes_are_paired():
    learner, data = mj.protonet(mj.PIXELS), blobs()
    tasks = mj.data.episodes(data.test, 3)

    def score(tasks, seed=0):
        return mj.evaluate(learner, {"embedding": {}, "head": {}}, tasks, 6, jax.random.key(seed), devices=1)

    first, listed = score(tasks), [tasks.sample(key) for key in jax.random.split(KEY, 6)]
    assert_close(first.minus(score(mj.augment.tasks(tasks, lambda key, x: x))).values, np.zeros(6))
    assert score(listed).minus(score(iter(listed))).mean == 0
    others = [mj.data.episodes(classes, 3) for classes in (data.val, blobs(seed=1).test)]
    for other in (score(tasks, 1), *map(score, [*others, mj.data.episodes(data.test, 3, 2), listed])):
        with pytest.raises(mj.InputError, match="same episodes"):
            first.minus(other)
    with pytest.raises(mj.InputError, match="same episodes"):
        score(listed).minus(score(listed[::-1]))
