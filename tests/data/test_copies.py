"""Exact copies are one group, so they never make a score better than chance on noise."""

import shutil

import jax
import numpy as np
import pytest

import metajax as mj
from tests.data.test_folders import write
from tests.helpers import KEY


def noise(copies):
    x = np.random.default_rng(0).normal(size=(100, 4, 1, 30)).astype("f").repeat(copies, 2)
    return x.reshape(-1, 30), np.arange(100).repeat(4 * copies)


@pytest.mark.parametrize("groups", [None, np.arange(1200)], ids=["no groups", "each copy in another group"])
def test_copies_of_noise_score_at_chance(groups):
    tasks, learner = mj.data.episodes(mj.data.from_arrays(*noise(3), groups).all, 5, 1, 2), mj.protonet(mj.PIXELS)
    score = mj.evaluate(learner, learner.init(KEY, tasks.sample(KEY)), tasks, 500, KEY)
    assert score.mean == pytest.approx(0.2, abs=0.04)


def test_no_episode_of_any_size_has_a_copy_on_both_sides():
    tasks = mj.data.variable_episodes(mj.data.from_arrays(*noise(3)).all, max_ways=6, max_support=20)
    support, query, _ = jax.device_get(jax.vmap(tasks.sample)(jax.random.split(KEY, 50)))
    for i in range(50):
        assert not set(support.x[i, support.mask[i], 0]) & set(query.x[i, query.mask[i], 0])


def test_a_picture_in_two_classes_is_named(tmp_path, tiny_backbone):
    write(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    shutil.copy(tmp_path / "cat/b.png", tmp_path / "dog/d.png")
    for read in (mj.data.load, lambda folder: mj.fit(folder, backbone=tiny_backbone)):
        with pytest.raises(mj.InputError, match=r"b\.png and .*d\.png are the same picture"):
            read(tmp_path)


def test_a_row_in_two_classes_is_named():
    with pytest.warns(UserWarning, match="1 examples are in more than one class, such as one in 'a' and 'c'"):
        mj.data.from_arrays([[1], [2], [1]], list("abc"))


def test_a_test_folder_that_copies_the_train_folder_gives_no_accuracy(tmp_path, tiny_backbone):
    shutil.copytree(write(tmp_path / "train", "cat/a.png", "dog/b.png"), tmp_path / "test")
    with pytest.warns(UserWarning, match="2 of the test pictures are copies"):
        assert mj.fit(tmp_path, backbone=tiny_backbone).scores == {}
