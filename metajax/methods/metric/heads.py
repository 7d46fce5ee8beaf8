"""A classifier over embeddings, and the arithmetic that such heads share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from metajax.core import batches, losses, tracing
from metajax.core.errors import InputError, checking
from metajax.core.types import Batch, Tree

MOST_UNDECLARED = 1_000  # support examples with no `ways`, since there is then an output for each
exact_product = functools.partial(jnp.matmul, precision="highest")


class Head(NamedTuple):
    """A classifier over embeddings. Its `labels` are `float[n, ways]`, and all zero in padding rows."""

    fit: Callable[[Tree, Array, Array], Tree]  # (params, support embeddings, labels) -> summary
    logits: Callable[..., Array]  # (params, summary, query embeddings) -> [m, ways]
    init: Callable[[Array, int], Tree] = lambda key, width: {}
    # (params, a whole episode's embeddings, labels) -> the training loss, in place of the cross-entropy
    loss: Callable[[Tree, Array, Array], Array] | None = None
    # Whether queries inform each other. If so, `logits` also gets their mask. If it is left out, they must not.
    transductive: bool | None = None
    # (logits, the queries' labels, their mask or None) -> the training loss, if there is no `loss`
    query_loss: Callable[[Array, Array, Array | None], Array] = losses.cross_entropy


def label_matrix(batch: Batch, ways: int | None) -> Array:
    """`float[n, ways]`, with rows of zeros for padding. See `metric_based` for the width without `ways`."""
    y = jnp.asarray(batch.y)
    hard = jnp.issubdtype(y.dtype, jnp.integer)
    with checking(f"Labels are int[n] classes or float[n, ways] soft labels, not {y.dtype}{list(y.shape)}."):
        chex.assert_rank(y, 1 if hard else 2)
    if ways and batch.ways and batch.ways > ways:
        raise InputError(f"The episodes have {batch.ways} ways, but the learner has {ways} outputs.")
    if not (ways or batch.ways) and hard:
        beyond = not isinstance(batch.y, jax.core.Tracer) and np.max(batch.y) >= len(y)
        if len(y) > MOST_UNDECLARED or beyond:
            raise InputError(
                "Say how many classes there are: pass ways= to the learner, or to the support set's Batch."
            )
    return batches.zero_padding(losses.soft_labels(y, ways or batch.ways or len(y)), batch.mask)


def unit(z: Array) -> Array:
    """Rows of length 1. A row of zeros stays so, with a finite gradient."""
    return z * lax.rsqrt(jnp.square(z).sum(-1, keepdims=True) + 1e-8)


def squared_distances(a: Array, b: Array) -> Array:
    """`[len(a), len(b)]`, by a matrix product."""
    centre = lax.stop_gradient(b.mean(0))  # far from the origin, the product would lose small distances
    a, b = a - centre, b - centre
    return jnp.square(a).sum(-1)[:, None] - 2 * exact_product(a, b.T) + jnp.square(b).sum(-1)


@functools.lru_cache(maxsize=64)
def require_inductive(head: Head, width: int, ways: int) -> None:
    """Try a head that has declared nothing on one query among two different sets of others."""

    def first_query() -> Array:
        keys = jax.random.split(jax.random.key(0), 4)
        params = head.init(keys[0], width)
        params = optax.tree.add_scale(params, 0.1, optax.tree.random_like(keys[1], params))  # a gate may start shut
        z = jax.random.normal(keys[2], (2 * ways, width)) / width**0.5
        summary = head.fit(params, z, jnp.tile(jnp.eye(ways), (2, 1)))
        queries = jax.random.normal(keys[3], (2, 8, width)).at[:, 0].set(0.1) / width**0.5
        return jax.nn.log_softmax(jnp.stack([head.logits(params, summary, each)[0] for each in queries]))

    with jax.default_matmul_precision("highest"):
        one, other = tracing.computed_now(first_query)
    if np.abs(one - other).max() > 1e-3 * np.abs(one).max():
        raise InputError(
            "This head lets queries inform each other. Declare that with Head(..., transductive=True), and let its "
            "logits take the queries' mask as a fourth argument."
        )
