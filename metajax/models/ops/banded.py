"""A convolution of a small picture with few channels, as a product of its whole rows with a banded matrix.

Most of that matrix is zeros. But its product fills the vector lanes, and no patches are copied number by number.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Padding = tuple[tuple[int, int], ...]


def convolve(x: Array, kernel: Array, padding: Padding) -> Array:
    """`[batch, height, width, in]` and `[*window, in, out]`, with a stride of 1."""
    (tall, wide, _, outputs), (batch, _, width, _) = kernel.shape, x.shape
    (top, bottom), (left, right) = padding
    rows = lax.pad(x.reshape(*x.shape[:2], -1), jnp.zeros((), x.dtype), [(0, 0, 0), (top, bottom, 0), (0, 0, 0)])
    rows = lax.optimization_barrier(rows)  # or XLA repeats the bounds checks of the padding in every slice
    height, columns = rows.shape[1] - tall + 1, width + left + right - wide + 1
    windows = jnp.concatenate([rows[:, tap : tap + height] for tap in range(tall)], -1).reshape(batch * height, -1)
    # meets[i, j, k]: tap k joins input column i to output column j
    meets = np.arange(width)[:, None, None] + left == np.arange(columns)[:, None] + np.arange(wide)
    band = jnp.einsum("ijk,hkco->hicjo", meets.astype(x.dtype), kernel).reshape(-1, columns * outputs)
    return (windows @ lax.optimization_barrier(band)).reshape(batch, height, columns, outputs)
