"""The per-parameter MLP optimizer (Metz et al. 2019).

An MLP reads a weight, its gradient, six momenta and the time, and gives (d, m):  w ← w − s·d·exp(s·m).
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core.errors import require_at_least
from metajax.core.rules import Rule
from metajax.core.types import Tree

DECAYS = np.array([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999], np.float32)[:, None]
TIME_SCALES = np.array([1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000], np.float32)
PER_WEIGHT = 2 + len(DECAYS)


def mlp(hidden: int = 32, scale: float = 1e-3) -> Rule:
    """`scale` is s, which keeps the steps of an untrained rule small."""
    require_at_least(1, hidden=hidden)

    def init(key: Array, _: Tree) -> Tree:
        widths = itertools.pairwise([PER_WEIGHT + len(TIME_SCALES), hidden, hidden, 2])
        return [
            (jax.random.normal(key, (outputs, inputs)) / math.sqrt(inputs), jnp.zeros((outputs, 1)))
            for key, (inputs, outputs) in zip(jax.random.split(key, 3), widths, strict=True)
        ]

    def start(_: Tree, weights: Tree) -> Tree:
        return jnp.zeros((), jnp.int32), jax.tree.map(lambda w: jnp.zeros((len(DECAYS), jnp.size(w))), weights)

    def step(params: Tree, state: Tree, weights: Tree, grads: Tree, loss: Array) -> tuple[Tree, Tree]:
        (kernel, bias), *layers = params
        t, momenta = state
        momenta = jax.tree.map(lambda m, g: DECAYS * m + (1 - DECAYS) * g.ravel(), momenta, grads)
        bias = bias + kernel[:, PER_WEIGHT:] @ jnp.tanh(t / TIME_SCALES - 1)[:, None]  # the same for every weight

        def updated(w: Array, g: Array, momenta: Array) -> Array:
            x = jnp.vstack([g.ravel(), w.ravel(), momenta])
            x = kernel[:, :PER_WEIGHT] @ (x * lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + 1e-5)) + bias
            for next_kernel, next_bias in layers:
                x = next_kernel @ jax.nn.relu(x) + next_bias
            return w - (scale * x[0] * jnp.exp(scale * x[1])).reshape(w.shape).astype(w.dtype)

        return jax.tree.map(updated, weights, grads, momenta), (t + 1, momenta)

    return Rule(start, step, init, recipe=("mlp", {"hidden": hidden, "scale": scale}))
