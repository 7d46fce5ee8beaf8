"""Each construction gives the classes and the boundaries of its theorem."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.methods.soft import constructions
from tests.helpers import KEY, assert_close

pytestmark = pytest.mark.usefixtures("float64")


def along(prototypes, start, end):
    """The classes from one prototype to another, and where they change, as shares of the way."""
    shares = (np.arange(2_000) + 0.5) / 2_000
    a, b = prototypes.points[start], prototypes.points[end]
    classes = np.asarray(prototypes.predict(a + shares[:, None] * (b - a)))
    changes = np.flatnonzero(np.diff(classes)) + 1
    return classes[[0, *changes]].tolist(), changes / 2_000


def classes_in_the_plane(prototypes):
    side = np.linspace(-1.2, 1.2, 301)
    return len(np.unique(prototypes.predict(np.stack(np.meshgrid(side, side), -1).reshape(-1, 2))))


def test_the_formula_and_a_point_on_a_prototype():
    points, labels = np.array([[0.0], [3], [10]]), np.array([[0.6, 0.4], [-1, 2], [50, 0]])
    assert_close(mj.soft_knn(points, labels, [[1], [3]], k=2), np.stack([labels[0] + labels[1] / 2, labels[1]]))
    assert_close(mj.soft_knn(points, [1, 0, 1], [[1]]), np.array([[1 / 2, 1 + 1 / 9]]))
    assert np.isfinite(jax.grad(lambda p: mj.soft_knn(p, labels, points).sum())(points)).all()
    with pytest.raises(mj.InputError, match="k must be"):
        mj.soft_knn(points, labels, [[1]], k=4)
    with pytest.raises(mj.InputError, match="shapes"):
        mj.soft_knn(points, labels, [[1, 2]])


def test_conversions():
    assert_close(mj.soft.to_probabilistic([2, 0], 4), np.eye(4)[[2, 0]])
    assert_close(mj.soft.to_probabilistic(np.log([[1, 3]]) - 5), np.array([[0.25, 0.75]]))
    assert mj.soft.to_hard([[0.2, -1, 7]]).tolist() == [2]


@given(st.integers(2, 40))
def test_n_classes_from_two(n):
    classes, boundaries = along(constructions.line(n), 0, 1)
    assert classes == list(range(n))
    assert_close(boundaries, np.arange(1, n) / n, atol=1e-3)


@pytest.mark.parametrize("label", [(3, 2, 0), (6, 5, 3, 0), (10, 9, 7, 4, 0), (15, 14, 12, 9, 5, 0)])
def test_published_labels(label):
    assert_close(constructions.line(len(label)).labels[0], np.array(label) / sum(label))


@pytest.mark.parametrize("m", [2, 4, 5, 6])
def test_star(m):
    classes, boundaries = along(constructions.star(m), m - 1, 0)
    assert classes == [m - 1, m, 0]
    assert_close(boundaries, np.array([5 / (4 * m + 7), 10 / (2 * m + 11)]), atol=1e-3)


@pytest.mark.parametrize("m", [4, 5, 8, 12])
def test_class_counts_and_polygon_edges(m):
    counts = [
        classes_in_the_plane(make(m)) for make in (constructions.star, constructions.polygon, constructions.wheel)
    ]
    assert counts == [2 * m - 1, 2 * m, 3 * m - 2]
    classes, boundaries = along(constructions.polygon(m), 0, 1)
    assert classes == [0, m, 1]
    assert_close(boundaries, np.array([1, 2]) / 3, atol=1e-3)


def test_circles():
    angles = np.linspace(0, 2 * np.pi, 360)
    for i in range(6):
        assert (constructions.circles().predict(i / 2 * np.stack([np.cos(angles), np.sin(angles)], 1)) == i).all()


@pytest.mark.parametrize("scale", [1, 1000])
def test_learned_prototypes_tell_more_classes_than_their_number(scale):
    y = np.arange(600) % 6
    x = scale * (
        np.stack([np.cos(y * np.pi / 3), np.sin(y * np.pi / 3)], 1)
        + 0.1 * np.random.default_rng(0).normal(size=(600, 2))
    )
    prototypes = mj.soft.learn_prototypes(x[:300], y[:300], 3, KEY, steps=500, batch_size=64)
    assert np.mean(prototypes.predict(x[300:]) == y[300:]) > 0.9  # hard labels could reach 0.5
