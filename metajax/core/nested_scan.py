"""A scan whose reverse derivative takes memory that grows with the logarithm of its length (Griewank 1992).

The steps are cut into a few blocks, and each of those into a few more. Only a block's first carry is stored, and the
backward pass runs the block again from there.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.types import Tree

MOST_BLOCKS = 8  # in a level. Each level stores that many carries, and runs every step once more

Step = Callable[[Tree, Array], tuple[Tree, Tree]]


def nested_scan(step: Step, carry: Tree, first: int, count: int) -> tuple[Tree, Tree]:
    """`lax.scan(step, carry, first + arange(count))`, for a `count` of at least 1."""
    sizes = level_sizes(count)
    slots = math.prod(sizes)
    if slots > count:
        step = partial(_unless_spare, step, first + count)

    def block(sizes: list[int], carry: Tree, start: Array) -> tuple[Tree, Tree]:
        if not sizes:
            return step(carry, start)
        starts = start + math.prod(sizes[1:]) * jnp.arange(sizes[0], dtype=jnp.int32)
        return lax.scan(jax.checkpoint(partial(block, sizes[1:]), prevent_cse=False), carry, starts)

    carry, records = block(sizes, carry, jnp.int32(first))
    return carry, jax.tree.map(lambda a: a.reshape(slots, *a.shape[len(sizes) :])[:count], records)


def level_sizes(count: int) -> list[int]:
    """The blocks in each of the fewest levels that hold `count` steps, as even as they can be."""
    levels = next(levels for levels in range(1, count + 1) if MOST_BLOCKS**levels >= count)
    size = next(size for size in range(1, MOST_BLOCKS + 1) if size**levels >= count)
    return [size, *level_sizes(math.ceil(count / size))] if levels > 1 else [size]


def _unless_spare(step: Step, end: int, carry: Tree, index: Array) -> tuple[Tree, Tree]:
    """Skipping the slots beyond the end spares the compiler a second, shorter nest for the remainder."""
    step = jax.jit(step, inline=True)  # traced once, for both its shapes and its values
    record = optax.tree.zeros_like(step.eval_shape(carry, index)[1])
    return lax.cond(index < end, step, lambda carry, _: (carry, record), carry, index)
