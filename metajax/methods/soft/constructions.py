"""The paper's prototypes in the plane. Margins shrink as classes grow, so use float64 beyond a dozen."""

import numpy as np

from metajax.core.errors import require_at_least
from metajax.methods.soft.knn import Prototypes

OWN, SHARED = 3, 2  # a prototype's weights for its own class, and for one that it shares with a neighbour


def line(classes: int) -> Prototypes:
    """N classes from two prototypes at (0, 0) and (N, 0), with class i between i and i + 1 (Theorem 7).

    Three classes is Theorem 1, and four is Lemma 6.
    """
    require_at_least(2, classes=classes)
    i = np.arange(classes)
    label = (classes * (classes - 1) - i * (i + 1)) / (2 * np.square(i).sum())
    return Prototypes(np.array([[0.0, 0], [classes, 0]]), np.stack([label, label[::-1]]), k=2)


def star(prototypes: int) -> Prototypes:
    """2M − 1 classes from a centre and M − 1 points at distance 1 around it (Theorem 3)."""
    require_at_least(2, prototypes=prototypes)
    return _graph(_wheel_points(prototypes), _spokes(prototypes))


def polygon(prototypes: int) -> Prototypes:
    """2M classes from a regular M-gon, which change at the thirds of each edge (Proposition 4)."""
    require_at_least(3, prototypes=prototypes)
    return _graph(_circle(prototypes), _rim(prototypes))


def wheel(prototypes: int) -> Prototypes:
    """3M − 2 classes from a regular (M − 1)-gon and its centre (Theorem 5)."""
    require_at_least(4, prototypes=prototypes)
    return _graph(_wheel_points(prototypes), _rim(prototypes - 1) + _spokes(prototypes))


def circles() -> Prototypes:
    """Five prototypes that put the circle of radius i/2 in class i, for i from 0 to 5 (Theorem 8)."""
    centre, outer = line(12).labels[:, :6]
    return Prototypes(14 * _wheel_points(5), np.stack([outer] * 4 + [centre]), k=5)


def _graph(points: np.ndarray, edges: list[tuple[int, int]]) -> Prototypes:
    """Class i is prototype i's own, and the classes of the edges follow."""
    shared = [[SHARED * (i in edge) for edge in edges] for i in range(len(points))]
    labels = np.hstack([OWN * np.eye(len(points)), shared])
    return Prototypes(points, labels / labels.sum(1, keepdims=True), k=2)


def _circle(count: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def _wheel_points(count: int) -> np.ndarray:
    return np.vstack([_circle(count - 1), [0, 0]])


def _rim(count: int) -> list[tuple[int, int]]:
    return [(i, (i + 1) % count) for i in range(count)]


def _spokes(count: int) -> list[tuple[int, int]]:
    return [(i, count - 1) for i in range(count - 1)]
