"""What the Linen and NNX adapters share: batch statistics, and a module's own mode arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core.batches import as_column


def moments(x: Array, mask: Array | None, features: Any = -1) -> tuple[Array, Array]:
    """The mean and variance of each feature, over the examples that `mask` keeps."""
    kept = np.atleast_1d(features) % x.ndim
    axes = tuple(axis for axis in range(x.ndim) if axis not in kept)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    # A model may have folded time or space into the batch axis.
    where = None if mask is None else as_column(jnp.repeat(mask, len(x) // len(mask)), x.ndim)
    mean = x.mean(axes, where=where, keepdims=True)
    # Centring on a constant is as exact as centring on the mean, and saves a pass in every derivative.
    centre = lax.stop_gradient(mean)
    variance = jnp.square(x - centre).mean(axes, where=where, keepdims=True) - jnp.square(mean - centre)
    return mean.squeeze(axes), variance.squeeze(axes)


def mode_arguments(call: Callable[..., Any], training: bool) -> dict[str, Any]:
    """Values for the usual ways in which a module asks whether it is training."""
    meanings = dict.fromkeys(("train", "training", "is_training"), training)
    meanings |= dict.fromkeys(("deterministic", "use_running_average"), not training)
    return {name: meanings[name] for name in inspect.signature(call).parameters if name in meanings}
