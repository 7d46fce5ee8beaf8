"""Convolution, batch norm and pooling of an image's few channels, as one matrix product.

The output's moments follow from those of the input's patches, so the norm folds into the kernel. Patches
and their moments do not depend on the weights, and an inner loop computes them once.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.batches import zero_padding
from metajax.models.ops.conv import chunk_count, in_parts, on_cpu, on_gpu, times_kernel
from metajax.models.ops.pool import larger, max_pool

LARGE_BYTES = 1 << 22  # of output, above which the unpooled activations are better made a few images at a time
_exact_product = partial(jnp.matmul, precision="highest")  # moments cancel, so never in bfloat16


def normalised_conv(
    x: Array, kernel: Array, affine: Callable[[Array, Array], tuple[Array, Array]], mask: Array | None, pool: bool
) -> Array:
    """A SAME 3x3 convolution y, then ReLU(y·gain + offset), then a 2x2 max-pool or else a stride of 2.

    `affine(mean, variance)` gives the gain and offset. With `pool`, the sides of `x` must be even.
    """
    n, height, width, _ = x.shape
    padding = lax.padtype_to_pads((height, width), (3, 3), (1, 1) if pool else (2, 2), "SAME")
    height, width = (height + 1) // 2, (width + 1) // 2
    # Moments about a rough centre lose no precision to large pixel values.
    centre = lax.stop_gradient(x[0 if mask is None else jnp.argmax(mask)].mean((0, 1)))
    # Columns and channels are padded as one axis, since a few channels do not fill a vector.
    x = jnp.pad(x.reshape(*x.shape[:2], -1), ((0, 0), padding[0], [len(centre) * side for side in padding[1]]))
    x = lax.optimization_barrier(x - jnp.tile(centre, x.shape[2] // len(centre))).reshape(*x.shape[:2], -1, len(centre))
    ones = jnp.ones((n, height, width, 1), x.dtype)

    def rows(top: int, left: int) -> Array:
        """The patches at one corner of each pool, with a 1 appended for the offset."""
        taps = [
            x[:, i : i + 2 * height - 1 : 2, j : j + 2 * width - 1 : 2]
            for i, j in itertools.product(range(top, top + 3), range(left, left + 3))
        ]
        return zero_padding(jnp.concatenate([*taps, ones], -1), mask).reshape(n * height * width, -1)

    corners = [rows(*corner) for corner in itertools.product(range(2 if pool else 1), repeat=2)]
    if on_gpu():  # where one long product costs fewer launches than four
        corners = [jnp.concatenate(corners)]
    gram = reduce(jnp.add, map(_gram, corners))
    gram = gram / gram[-1, -1]  # the column of ones counts the patches, and sums them
    mean = gram[-1, :-1]
    covariance = gram[:-1, :-1] - jnp.outer(mean, mean)

    kernel = kernel.reshape(len(mean), -1)
    bias = _exact_product(jnp.tile(centre, 9), kernel)
    variance = jnp.maximum((kernel * _exact_product(covariance, kernel)).sum(0), 0)
    gain, offset = affine(_exact_product(mean, kernel) + bias, variance)
    folded = jnp.vstack([kernel * gain, bias * gain + offset])

    def activations(corners: list[Array]) -> Array:
        products = [times_kernel(corner, folded) for corner in corners]
        if on_gpu() and pool:
            products = [max_pool(products[0].reshape(4, -1), (4, 1), (4, 1), [(0, 0)] * 2)]
        return jax.nn.relu(reduce(larger, products))

    image_bytes = height * width * folded.shape[1] * x.dtype.itemsize
    if on_cpu() and pool and n * image_bytes > LARGE_BYTES:
        chunks = chunk_count(n, 8 * image_bytes)  # four corners, and what their derivatives need
        y = lax.map(activations, [corner.reshape(chunks, -1, len(folded)) for corner in corners])
    else:
        y = activations(corners)
    return y.reshape(n, height, width, -1)


def _gram(rows: Array) -> Array:
    if not on_gpu():
        return _exact_product(rows.T, rows)
    parts = in_parts(rows)
    return _exact_product(parts.mT, parts).sum(0)
