"""What the learned transforms share: they train on pairs of examples of one class."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from metajax.core import batches
from metajax.core.errors import InputError
from metajax.core.types import Aux, Batch, Episode, Tree
from metajax.data.augment.apply import Transform


class Generator(NamedTuple):
    """`mj.train` takes it like a learner, on episodes of the classes that have many examples."""

    init: Callable[[Array, Episode], Tree]
    loss: Callable[[Tree, Episode, Array], tuple[Array, Aux]]
    transform: Callable[[Tree], Transform]  # from the trained parameters


def pairs(episode: Episode) -> Batch:
    """For each query, a support example of its class as `x`, and the query itself as `y`."""
    support, query, _ = batches.checked_episode(episode)
    if not jnp.issubdtype(query.y.dtype, jnp.integer):
        raise InputError("A generator learns from examples of one class, so it needs whole-number labels.")
    same = (query.y[:, None] == support.y) & batches.real_rows(support)
    given, other = batches.as_inputs(jnp.asarray(support.x)[same.argmax(1)]), batches.as_inputs(query.x)
    return Batch(given, other, same.any(1) & batches.real_rows(query))
