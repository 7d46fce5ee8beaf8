import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.data import augment
from tests.helpers import KEY, assert_close, assert_identical, blobs, random_episode, smooth_net, stack

NEAREST_MEAN = mj.protonet(mj.PIXELS, ways=3)
NO_PARAMS = {"embedding": {}, "head": {}}
TASKS = mj.data.episodes(blobs().train, 3, 2, 2)


def jitter(key, x):
    return x + jax.random.normal(key, x.shape)


def mirror(key, x):
    return -x


class Growing:
    """A source that learns, and is no pytree."""

    def init_state(self):
        return jnp.zeros(())

    def sample(self, key, state):
        return TASKS.sample(key)

    def update(self, state, episodes, metrics):
        return state + 1


def test_an_augmented_source_has_the_same_episodes_with_fresh_noise_in_each_example():
    keys = jax.random.split(KEY, 50)
    plain, noisy = (jax.jit(jax.vmap(source.sample))(keys) for source in (TASKS, augment.tasks(TASKS, jitter)))
    assert_identical((noisy.support.y, noisy.query.y, noisy.classes), (plain.support.y, plain.query.y, plain.classes))
    noise = np.concatenate([noisy.support.x - plain.support.x, noisy.query.x - plain.query.x]).reshape(-1, 6)
    assert len(np.unique(noise.round(3), axis=0)) == len(noise)
    assert noise.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("source", "count"), [(TASKS, 100), (mj.data.Listed(stack([random_episode()] * 3)), 3)])
def test_evaluation_sees_the_augmented_examples(source, count):
    blank = augment.tasks(source, lambda key, x: 0 * x)
    assert_close(mj.evaluate(NEAREST_MEAN, NO_PARAMS, blank, 100, devices=1).values, np.full(count, 1 / 3))


def test_a_source_that_learns_still_does():
    learner, source = mj.protonet(smooth_net(None)), augment.tasks(Growing(), jitter)
    assert mj.train(learner, source, optax.sgd(0.1), 3, 1, devices=1).last.sampler == 3


def test_the_data_is_an_argument_and_a_run_knows_that_it_was_augmented():
    source = augment.tasks(TASKS, jitter)
    assert any(leaf is TASKS.pool.x for leaf in jax.tree.leaves(source))
    assert source.fingerprint != TASKS.fingerprint


def test_an_enlarged_learner_is_the_plain_one_on_the_larger_support_set():
    plain, episode = mj.maml(smooth_net(), inner=optax.sgd(0.5)), random_episode()
    enlarged, params, (x, y, _) = augment.enlarged(plain, mirror, 2), plain.init(KEY, episode), episode.support
    larger = mj.Batch(jnp.vstack([x, -x, -x]), jnp.tile(y, 3))

    @jax.jit(static_argnums=0)
    def outcome(learner, support):
        outputs = learner.predict(learner.adapt(params, support, KEY), episode.query.x)
        return outputs, learner.loss(params, episode._replace(support=support), KEY)[0]

    assert_close(outcome(enlarged, episode.support), outcome(plain, larger))


def test_evaluation_does_not_embed_its_way_around_the_variants():
    # With its mirror image beside each example, every class has its mean at zero.
    score = mj.evaluate(augment.enlarged(NEAREST_MEAN, mirror, 1), NO_PARAMS, mj.data.episodes(blobs().train, 3), 100)
    assert_close(score.values, 1 / 3)
