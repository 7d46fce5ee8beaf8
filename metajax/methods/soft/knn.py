"""Soft-label prototype k-nearest neighbours.

scores(x) = Σ yᵢ / ‖x − xᵢ‖ over the k nearest prototypes.

A label is hard (a class number), probabilistic (a distribution over classes) or unrestricted (any vector).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core import losses
from metajax.core.batches import as_inputs
from metajax.core.errors import InputError


class Prototypes(NamedTuple):
    """A classifier: the arguments of `soft_knn` but for `x`."""

    points: Any  # [m, ...]
    labels: Any  # float[m, classes]
    k: int | None = None

    def predict(self, x: Any) -> Array:
        return soft_knn(self.points, self.labels, x, self.k).argmax(-1)


def soft_knn(prototypes: Any, labels: Any, x: Any, k: int | None = None) -> Array:
    """`[n, classes]` scores for the rows of `x`, from the `k` nearest prototypes, or from all.

    On a prototype, where the formula divides by zero, the scores are that prototype's label.
    """
    prototypes, labels, x = as_inputs(jnp.asarray(prototypes)), jnp.asarray(labels), as_inputs(jnp.asarray(x))
    if labels.ndim == 1:
        labels = to_probabilistic(labels)
    if len(labels) != len(prototypes) or x.ndim != prototypes.ndim or x.shape[1:] != prototypes.shape[1:]:
        raise InputError(
            f"Expected [m, ...] prototypes, [m, classes] labels and [n, ...] points, but their shapes are "
            f"{prototypes.shape}, {labels.shape} and {x.shape}."
        )
    k = len(prototypes) if k is None else k
    if not 1 <= k <= len(prototypes):
        raise InputError(f"k must be from 1 to the number of prototypes, {len(prototypes)}; got {k}.")
    differences = x[:, None].astype(jnp.result_type(x, prototypes, float)) - prototypes
    negated, nearest = lax.top_k(-jnp.square(differences).reshape(len(x), len(prototypes), -1).sum(-1), k)
    on_top = negated == 0
    inverse = lax.rsqrt(jnp.where(on_top, 1, -negated))
    count = on_top.sum(1, keepdims=True)
    weights = jnp.where(count > 0, on_top / jnp.maximum(count, 1), inverse)
    return jnp.einsum("nk,nkc->nc", weights, labels[nearest], precision="highest")


def to_probabilistic(labels: Any, classes: int | None = None) -> Array:
    """Hard labels as one-hot rows of `classes` entries, and unrestricted ones by a softmax."""
    labels = jnp.asarray(labels)
    if labels.ndim > 1:
        return jax.nn.softmax(labels.astype(jnp.result_type(labels, float)))
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(f"Hard labels are whole numbers, not {labels.dtype}.")
    return losses.soft_labels(labels, classes or int(labels.max()) + 1)


def to_hard(labels: Any) -> Array:
    """The class with the largest entry of each probabilistic or unrestricted label."""
    return jnp.argmax(jnp.asarray(labels), -1)
