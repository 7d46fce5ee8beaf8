import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.data.samplers.pool import distinct
from tests.helpers import KEY, assert_close, assert_identical


def numbered(counts):
    """Each example is (its class, its own number)."""
    labels = np.repeat(np.arange(len(counts)), counts)
    return mj.data.from_arrays(np.stack([labels, np.arange(len(labels))], 1)[::-1], labels[::-1])


def many(tasks, count):
    return jax.device_get(jax.jit(jax.vmap(tasks.sample))(jax.random.split(KEY, count)))


def assert_uniform(values, outcomes):
    _, counts = np.unique(values, axis=0, return_counts=True)
    expected = len(values) / outcomes
    assert len(counts) == outcomes
    assert np.abs(counts - expected).max() < 4.5 * np.sqrt(expected)


def test_every_ordered_draw_is_equally_likely():
    draws = np.asarray(distinct(KEY, np.full(30_000, 5), 3))
    assert (np.diff(np.sort(draws)) > 0).all()
    assert_uniform(draws, 5 * 4 * 3)


@given(st.lists(st.integers(6, 9), min_size=4, max_size=8), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_episodes_are_well_formed(counts, ways, shots, queries):
    support, query, classes = many(mj.data.episodes(numbered(counts).all, ways, shots, queries), 20)
    assert (np.diff(np.sort(classes)) > 0).all()
    assert (np.diff(np.sort(np.hstack([support.x[..., 1], query.x[..., 1]]))) > 0).all()
    for batch, each in ((support, shots), (query, queries)):
        assert_identical(batch.x[..., 0], np.take_along_axis(classes, batch.y, 1))
        assert (np.sort(batch.y) == np.arange(ways).repeat(each)).all()


def test_classes_labels_and_examples_are_drawn_uniformly():
    support, _, classes = many(mj.data.episodes(numbered([4] * 6).all, 3), 6_000)
    for label in range(3):
        assert_uniform(classes[:, label], 6)
    assert_uniform(support.x[:, 0, 1], 24)


@pytest.mark.parametrize(("classes", "sizes"), [(10, [5, 0, 5]), (15, [5, 5, 5]), (50, [30, 10, 10])])
def test_sampled_splits_share_no_class(classes, sizes):
    data = numbered([2] * classes)
    splits = [data.train, data.val, data.test]
    assert list(map(len, splits)) == sizes
    seen = [np.unique(many(mj.data.episodes(split), 200).classes) for split in splits if len(split)]
    assert sorted(np.concatenate(seen)) == list(range(classes))


def test_a_rotated_class_is_one_turn_of_its_parent():
    images = np.random.default_rng(0).integers(0, 256, (20, 3, 3, 1), np.uint8)
    test = mj.data.from_arrays(images.repeat(2, 0), np.arange(20).repeat(2)).test.rotated()
    test = dataclasses.replace(test, groups_copies=False)
    support, query, classes = many(mj.data.episodes(test, ways=20), 1)
    assert set(classes[0] // 4) == set(map(int, test.names))
    for batch in (support, query):
        expected = [np.rot90(images[c // 4], c % 4) / 255 for c in classes[0, batch.y[0]]]
        assert_close(batch.x[0], np.stack(expected))


def test_what_is_too_small_is_named():
    data = mj.data.from_arrays(np.arange(7)[:, None], ["cat"] * 5 + ["dog"] * 2)
    with pytest.raises(mj.InputError, match=r"'dog' has 2 examples.* need 3"):
        mj.data.episodes(data.all, ways=2, shots=2, queries=1)
    with pytest.raises(mj.InputError, match="need 3 classes, but this split has 2"):
        mj.data.episodes(data.all, ways=3)
    with pytest.raises(mj.InputError, match=r"data\.train"):
        mj.data.episodes(data)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((3, 1)), [0, 1], "one label for each"),
        ([[0.0], [np.nan]], [0, 1], "Row 1 of x"),
        ([["a"]], [0], "numbers"),
    ],
)
def test_bad_arrays(x, y, message):
    with pytest.raises(mj.InputError, match=message):
        mj.data.from_arrays(x, y)


def test_sinusoids_are_mamls():
    support, query, _ = many(mj.data.sinusoids(5, 7), 500)
    x, y = (np.concatenate(pair, 1) for pair in zip(support[:2], query[:2], strict=True))
    basis = np.concatenate([np.sin(x), -np.cos(x)], -1)
    weights = np.linalg.pinv(basis) @ y
    assert_close(basis @ weights, y, atol=1e-4)
    amplitude, phase = np.linalg.norm(weights, axis=1), np.arctan2(weights[:, 1], weights[:, 0])
    assert_close(
        [float(f(a)) for a in (amplitude, phase, x) for f in (np.min, np.max)], [0.1, 5, 0, np.pi, -5, 5], atol=0.05
    )
