"""Fewer prototypes than classes, learned with their unrestricted labels by gradient descent."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import batches, losses
from metajax.core.batches import as_inputs
from metajax.core.errors import require_at_least
from metajax.core.types import Batch, Tree
from metajax.methods.soft.knn import Prototypes, soft_knn, to_probabilistic

SHARPNESS = 10  # inverse distances differ little, so labels need large entries to give confident logits


def learn_prototypes(
    x: Any, y: Any, count: int, key: Array, *, steps: int = 2_000, batch_size: int = 256, rate: float = 0.03
) -> Prototypes:
    """`count` prototypes whose `soft_knn` scores, as logits, minimise the cross-entropy of the classes `y`."""
    require_at_least(1, count=count, steps=steps, batch_size=batch_size)
    x, y = as_inputs(jnp.asarray(x)), to_probabilistic(y)
    rows = batches.size(Batch(x, y))
    centre, spread = x.mean(0), x.var(0).mean() ** 0.5  # so that one rate suits data of any scale
    radius = spread * centre.size**0.5
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def in_data_units(params: Tree) -> Tree:
        points, labels = params
        # Labels that sum to zero over the prototypes cancel what all inverse distances have in common.
        contrasts = SHARPNESS * (labels - labels.mean(0)) + labels.mean(0) / SHARPNESS
        return centre + spread * points, radius * contrasts

    def loss(params: Tree, batch: Batch) -> Array:
        points, labels = in_data_units(params)
        return losses.cross_entropy(soft_knn(points, labels, batch.x), batch.y)

    @jax.jit
    def descend(x: Array, y: Array, key: Array) -> Tree:
        def step(carry: Tree, key: Array) -> tuple[Tree, None]:
            params, moments = carry
            chosen = jax.random.randint(key, (batch_size,), 0, rows)
            updates, moments = optimizer.update(jax.grad(loss)(params, Batch(x[chosen], y[chosen])), moments)
            return (optax.apply_updates(params, updates), moments), None

        start_key, key = jax.random.split(key)
        start = (0.3 * jax.random.normal(start_key, (count, *centre.shape)), jnp.zeros((count, y.shape[1])))
        return lax.scan(step, (start, optimizer.init(start)), jax.random.split(key, steps))[0][0]

    return Prototypes(*in_data_units(descend(x, y, key)))
