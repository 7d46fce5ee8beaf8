"""A 3x3 convolution in 16 products for each 2x2 of outputs, rather than 36 (Lavin and Gray 2016).

    Y = Aᵀ[(G·kernel·Gᵀ) ⊙ (Bᵀ·tile·B)]A,  over 4x4 tiles of the input that overlap by two.

Barriers make XLA compute each stage once, rather than again inside every use of it.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

Grid = list[list[Array]]
COPIES = 4  # of each input, in the overlapping tiles


def transformed(kernel: Array) -> Grid:
    """G·kernel·Gᵀ, as 4x4 matrices of `[in, out]`."""
    grid = [list(jnp.unstack(row)) for row in jnp.unstack(kernel)]
    return _both_ways(lambda a, b, c: [a, (a + b + c) / 2, (a - b + c) / 2, c], grid)


def convolve(x: Array, kernel: Grid, padding: Sequence[tuple[int, int]]) -> Array:
    """`[n, height, width, in]` by a `transformed` kernel, with a stride of 1."""
    n, (height, width) = len(x), (side + sum(pad) - 2 for side, pad in zip(x.shape[1:3], padding, strict=True))
    rows, columns = (height + 1) // 2, (width + 1) // 2
    to_whole_tiles = [(low, high + side % 2, 0) for (low, high), side in zip(padding, (height, width), strict=True)]
    x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *to_whole_tiles, (0, 0, 0)]))

    tiles = [[x[:, i : i + 2 * rows - 1 : 2, j : j + 2 * columns - 1 : 2] for j in range(4)] for i in range(4)]
    tiles = _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], tiles)
    products = [
        [(tiles[i][j].reshape(n * rows * columns, -1) @ kernel[i][j]).reshape(n, rows, columns, -1) for j in range(4)]
        for i in range(4)
    ]
    y = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], lax.optimization_barrier(products))
    return jnp.stack([jnp.concatenate(row, -1) for row in y], 2).reshape(n, 2 * rows, 2 * columns, -1)[
        :, :height, :width
    ]


def _both_ways(transform: Callable[..., list[Array]], grid: Grid) -> Grid:
    """Apply a transform along the rows of a grid, and then along its columns."""
    for _ in range(2):
        grid = [list(column) for column in zip(*(transform(*row) for row in grid), strict=True)]
    return lax.optimization_barrier(grid)
