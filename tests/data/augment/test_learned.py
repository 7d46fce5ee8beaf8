import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.data import augment
from metajax.data.augment.generator import pairs
from tests.helpers import KEY, assert_close, assert_identical, blobs, padded, random_episode


def test_a_pair_is_of_one_class_and_has_no_padding():
    support = mj.Batch(jnp.array([[0.0], [10], [20], [21]]), jnp.array([0, 1, 2, 2]), jnp.array([1, 0, 0, 1], bool))
    given, other, real = pairs(
        mj.Episode(support, padded(mj.Batch(jnp.array([[22.0], [11], [1]]), jnp.array([2, 1, 0]))))
    )
    assert_identical((given[real, 0], other[real, 0]), (np.array([21, 0]), np.array([22, 1])))


def test_the_delta_encoder_varies_an_unseen_class_as_the_training_classes_vary():
    data = blobs(classes=100)  # two features tell the class; within one, the others have a deviation of 1.5
    donors = mj.data.episodes(data.train, ways=32)
    generator = augment.delta_encoder(donors, code=4, hidden=32, bank=16)
    run = mj.train(generator, donors, optax.adam(1e-2), 500, 1, devices=1)
    x = data.test.x[::12]
    drawn = np.asarray(augment.variants(generator.transform(run.params), KEY, x, 100))
    assert np.abs(drawn - x)[..., :2].mean() < 0.25  # other classes are about 1.1 away
    assert 1 < drawn[..., 2:].std(0).mean() < 2.5


def test_each_player_of_the_gan_follows_its_own_loss_alone():
    gan, episode = augment.conditional_gan(width=2, noise=2), random_episode((8, 8, 1), shots=1, queries=1)
    params = jax.jit(gan.init)(KEY, episode)

    def value(params):
        total, aux = gan.loss(params, episode, KEY)
        return {"total": total, **aux.metrics}

    slopes = jax.jit(jax.jacrev(value))(params)
    for player, other in (("artist", "critic"), ("critic", "artist")):
        assert optax.tree.norm(slopes[f"{player}_loss"][player]) > 0
        assert optax.tree.norm(slopes[f"{player}_loss"][other]) == 0
        assert_close(slopes["total"][player], slopes[f"{player}_loss"][player])


def test_the_gan_learns_the_direction_in_which_a_class_varies():
    """A class is a spot in some row, and its examples lie in any of several columns."""
    random, (rows, columns) = np.random.default_rng(0), np.indices((12, 12))

    def spot(row, column):
        return np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 3)[..., None].astype("float32")

    x = [spot(row, random.uniform(3, 8)) for row in np.linspace(3, 8, 16) for _ in range(20)]
    source = mj.data.episodes(mj.data.from_arrays(x, np.arange(16).repeat(20)).all, ways=16)
    gan = augment.conditional_gan(width=4, noise=4)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, 1_000), b1=0.0, b2=0.99)
    run = mj.train(gan, source, optimizer, 1_000, 1, devices=1)
    drawn = jax.jit(lambda x: augment.variants(gan.transform(run.params), KEY, x, 100))(spot(5.4, 5.5)[None])
    row, column = np.unravel_index(np.asarray(drawn).reshape(100, -1).argmax(1), (12, 12))
    assert abs(row.mean() - 5.4) < 1
    assert column.std() > max(1, 1.5 * row.std())


def test_the_wrong_kind_of_example_is_named():
    with pytest.raises(mj.InputError, match="vectors of features"):
        augment.delta_encoder(mj.data.episodes(mj.data.load("glyphs").train))
    with pytest.raises(mj.InputError, match="image, not shape"):
        augment.conditional_gan().init(KEY, random_episode())
    with pytest.raises(mj.InputError, match="whole-number labels"):
        pairs(mj.data.sinusoids().sample(KEY))
