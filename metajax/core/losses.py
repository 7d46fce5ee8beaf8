"""Losses and scores. A loss is any `loss(outputs, y)` that returns the mean, or one value per example."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.batches import as_column, masked_mean
from metajax.core.errors import InputError
from metajax.core.types import Batch, Metrics

Loss = Callable[[Array, Array], Array]

# The logit of a class that is not in the episode. Its probability is exactly 0, and unlike -inf it
# stays harmless when a loss multiplies it by a label of 0.
ABSENT = -1e9


def cross_entropy(logits: Array, y: Array) -> Array:
    """The mean cross-entropy against `int[n]` classes or `float[n, ways]` soft labels."""
    return -(_labels_like(logits, y) * jax.nn.log_softmax(logits)).sum(-1).mean()


def mse(outputs: Array, y: Array) -> Array:
    """The mean squared error. Shapes must agree, but for a trailing axis of length 1."""
    outputs, y = jnp.asarray(outputs), jnp.asarray(y)
    if outputs.shape != y.shape and (*y.shape, 1) != outputs.shape and (*outputs.shape, 1) != y.shape:
        raise InputError(f"Each output has shape {outputs.shape[1:]}, but each target {y.shape[1:]}.")
    return jnp.square(outputs - y.reshape(outputs.shape)).mean()


def accuracy(logits: Array, y: Array) -> Array:
    """The share of right answers. Tied classes share the credit, so a constant model scores chance."""
    labels = _labels_like(logits, y)
    chosen, right = logits == logits.max(-1, keepdims=True), labels == labels.max(-1, keepdims=True)
    credit = (chosen & right).sum(-1) / chosen.sum(-1)
    return jnp.where(jnp.isnan(logits + labels).any(-1), jnp.nan, credit).mean()


def soft_labels(y: Array, ways: int) -> Array:
    """Labels as `float[n, ways]`. A class outside the range becomes NaN, never a row of zeros."""
    y = jnp.asarray(y)
    if not jnp.issubdtype(y.dtype, jnp.integer):
        return y
    return jnp.where(((y >= 0) & (y < ways))[..., None], jax.nn.one_hot(y, ways), jnp.nan)


def over_batch(loss: Loss, outputs: Array, batch: Batch) -> Array:
    """The mean of any loss over the real examples of a batch."""
    if batch.mask is None:
        return jnp.mean(loss(outputs, batch.y))
    each = jax.vmap(lambda output, y: jnp.mean(loss(output[None], y[None])))(outputs, batch.y)
    return masked_mean(each, batch.mask)


def classifies(outputs: Array, y: Array, loss: Loss | None = None) -> bool:
    """Whether the outputs are logits: the loss says so, or there are several for each whole-number label."""
    whole = jnp.issubdtype(jnp.result_type(y), jnp.integer)
    return loss is cross_entropy or (whole and outputs.ndim == jnp.ndim(y) + 1 and outputs.shape[-1] > 1)


def score(outputs: Array, batch: Batch, loss: Loss | None = None) -> Metrics:
    """`accuracy` for a classifier, `mse` for the default regression, and otherwise the `loss` itself."""
    if classifies(outputs, batch.y, loss):
        return {"accuracy": over_batch(accuracy, outputs, batch)}
    if loss is None or loss is mse:
        return {"mse": over_batch(mse, outputs, batch)}
    return {"loss": over_batch(loss, outputs, batch)}


def present_classes(batch: Batch, ways: int) -> Array:
    """`bool[ways]`: the classes that some real example belongs to."""
    member = soft_labels(batch.y, ways) != 0
    if batch.mask is not None:
        member &= as_column(batch.mask, member.ndim)
    return member.reshape(-1, member.shape[-1]).any(0)


def hide_absent(logits: Array, present: Array | None) -> Array:
    """Give probability 0 to the classes that are not `present`."""
    return logits if present is None else jnp.where(present, logits, ABSENT)


def _labels_like(logits: Array, y: Array) -> Array:
    labels = soft_labels(y, logits.shape[-1])
    if labels.shape != logits.shape:
        raise InputError(
            f"Logits of shape {logits.shape} need whole-number labels of shape {logits.shape[:-1]} or soft "
            f"labels of their own shape, not {jnp.result_type(y)} labels of shape {jnp.shape(y)}."
        )
    return labels.astype(logits.dtype)
