"""Losses and scores.

A loss is any `loss(outputs, y)`. It sees the model's outputs for the whole batch, and returns a number, or one
value for each example, token or pixel, or a pair of that and a dict of further metrics.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.batches import as_column, masked_mean, zero_padding
from metajax.core.errors import InputError, checking
from metajax.core.masking import Loss, over_batch
from metajax.core.types import Batch, Metrics, Tree

__all__ = [
    "accuracy",
    "classifies",
    "cross_entropy",
    "hide_absent",
    "mse",
    "over_batch",
    "present_classes",
    "score",
    "soft_labels",
]

# The logit of a class that is not in the episode. Its probability is exactly 0, and unlike -inf it
# stays harmless when a loss multiplies it by a label of 0.
ABSENT = -1e9


def cross_entropy(logits: Array, y: Array, mask: Array | None = None) -> Array:
    """The mean cross-entropy against `int[n]` classes or `float[n, ways]` soft labels."""
    labels = zero_padding(_labels_like(logits, y), mask)
    return masked_mean(-(labels * jax.nn.log_softmax(logits)).sum(-1), mask)


def mse(outputs: Array, y: Array, mask: Array | None = None) -> Array:
    """The mean squared error. Shapes must agree, except for a trailing axis of length 1."""
    outputs, y = jnp.asarray(_one_array(outputs)), jnp.asarray(y)
    if outputs.shape != y.shape and (*y.shape, 1) != outputs.shape and (*outputs.shape, 1) != y.shape:
        raise InputError(f"Each output has shape {outputs.shape[1:]}, but each target {y.shape[1:]}.")
    return masked_mean(jnp.square(zero_padding(outputs.reshape(y.shape) - y, mask)), mask)


def accuracy(logits: Array, y: Array, mask: Array | None = None) -> Array:
    """The share of right answers. Tied classes share the credit, so a constant model scores chance."""
    labels = _labels_like(logits, y)
    chosen, right = logits == logits.max(-1, keepdims=True), labels == labels.max(-1, keepdims=True)
    credit = (chosen & right).sum(-1) / chosen.sum(-1)
    return masked_mean(jnp.where(jnp.isnan(logits + labels).any(-1), jnp.nan, credit), mask)


def soft_labels(y: Array, ways: int) -> Array:
    """Labels as `float[n, ways]`. A class outside the range becomes NaN, never a row of zeros."""
    y = jnp.asarray(y)
    if not jnp.issubdtype(y.dtype, jnp.integer):
        return y
    return jnp.where(((y >= 0) & (y < ways))[..., None], jax.nn.one_hot(y, ways), jnp.nan)


def with_metrics(loss: Loss, outputs: Tree, batch: Batch) -> tuple[Array, Metrics]:
    """`over_batch`, with the further metrics that a loss may return beside its value."""
    result = over_batch(loss, outputs, batch)
    value, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(value, Array) and isinstance(extras, dict)):
        raise InputError(f"A loss returns an array, or a pair of that and a dict, not {jax.tree.structure(result)}.")
    return value, extras


def classifies(outputs: Tree, y: Array, loss: Loss | None = None, *, ways: int | None = None) -> bool:
    """Whether the outputs are declared to be logits: by the loss `cross_entropy`, or by a batch's `ways`."""
    if loss is cross_entropy or loss is mse:
        return loss is cross_entropy
    one_array = jax.tree_util.all_leaves([outputs, y])
    if ways is None or not one_array or jnp.ndim(outputs) < 2:
        return False
    return outputs.shape[-1] > 1 and jnp.shape(y) in (outputs.shape, outputs.shape[:-1])


def score(outputs: Tree, batch: Batch, loss: Loss | None = None) -> Metrics:
    """`accuracy` for what `classifies`, and otherwise the `loss` itself, which by default is `mse`."""
    if classifies(outputs, batch.y, loss, ways=batch.ways):
        return {"accuracy": over_batch(accuracy, outputs, batch)}
    if loss not in (None, mse):
        return {"loss": with_metrics(loss, outputs, batch)[0]}
    try:
        return {"mse": over_batch(mse, outputs, batch)}
    except InputError as error:
        if loss:
            raise
        raise InputError(
            f"{error} If this is no regression, declare its score: give the learner score=metajax.metrics.ACCURACY "
            "or another Metric."
        ) from error


def present_classes(batch: Batch, ways: int) -> Array:
    """`bool[ways]`: the classes that some real example belongs to."""
    member = soft_labels(batch.y, ways) != 0
    if batch.mask is not None:
        member &= as_column(batch.mask, member.ndim)
    return member.reshape(-1, member.shape[-1]).any(0)


def hide_absent(logits: Array, present: Array | None) -> Array:
    """Give probability 0 to the classes that are not `present`."""
    return logits if present is None else jnp.where(present, logits, ABSENT)


def _one_array(outputs: Tree) -> Array:
    if isinstance(outputs, tuple | dict):
        raise InputError(
            "The model has several outputs, and this loss takes one. Choose it in a loss of your own, such as "
            "lambda outputs, y: cross_entropy(outputs[0], y), or with metajax.models.with_output(model, 0)."
        )
    return outputs


def _labels_like(logits: Array, y: Array) -> Array:
    labels = soft_labels(y, _one_array(logits).shape[-1])
    with checking(
        f"Logits of shape {logits.shape} need whole-number labels of shape {logits.shape[:-1]} or soft labels of "
        f"their own shape, not {jnp.result_type(y)} labels of shape {jnp.shape(y)}."
    ):
        chex.assert_equal_shape([logits, labels])
    return labels.astype(logits.dtype)
