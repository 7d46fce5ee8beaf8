"""The Delta-encoder (Schwartz et al. 2018): apply to a rare class the differences seen within rich ones.

For features x and x′ of one class,  δ = E(x′, x)  is so narrow that  x + D(δ, x) ≈ x′  must take the class from x.
A new example of an unseen class is  x + D(δ, x),  with δ from a pair of the training classes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax import models
from metajax.core import batches
from metajax.core.errors import InputError, require_at_least
from metajax.core.sources import Tasks, as_source, episode_shapes
from metajax.core.types import Aux, Episode, Tree
from metajax.data.augment.apply import Transform
from metajax.data.augment.generator import Generator, pairs
from metajax.models.network import as_network


def delta_encoder(donors: Tasks, *, code: int = 16, hidden: int = 256, bank: int = 256) -> Generator:
    """A generator of `[features]` vectors, such as a frozen network's embeddings.

    Args:
        donors: episodes of the training classes. The differences in `bank` of them are kept, to be lent.
        code: the width of δ.
    """
    require_at_least(1, code=code, hidden=hidden, bank=bank)
    donors = as_source(donors)
    shape = episode_shapes(donors).support.x.shape[1:]
    if len(shape) != 1:
        raise InputError(f"The Delta-encoder takes vectors of features, not examples of shape {shape}. Embed them.")
    encoder, decoder = (as_network(models.MLP(width, (hidden,), jax.nn.leaky_relu)) for width in (code, *shape))

    def encode(params: Tree, other: Array, given: Array) -> Array:
        return encoder.apply(params["encoder"], jnp.hstack([other - given, given]))[0]

    def decode(params: Tree, delta: Array, given: Array) -> Array:
        return given + decoder.apply(params["decoder"], jnp.hstack([delta, given]))[0]

    def init(key: Array, episode: Any) -> Tree:
        first, second = jax.random.split(key)
        return {
            "encoder": encoder.init(first, jnp.zeros((1, 2 * shape[0]))),
            "decoder": decoder.init(second, jnp.zeros((1, code + shape[0]))),
        }

    def loss(params: Tree, episode: Episode, key: Array) -> tuple[Array, Aux]:
        given, other, real = pairs(episode)
        error = jnp.square(decode(params, encode(params, other, given), given) - other).mean(1)
        value = batches.masked_mean(error, real)
        return value, Aux({"mse": value})

    def transform(params: Tree) -> Transform:
        @jax.jit
        def differences(key: Array) -> tuple[Array, Array]:
            given, other, real = pairs(donors.sample(key))
            return encode(params, other, given), real

        deltas, real = jax.vmap(differences)(jax.random.split(jax.random.key(0), bank))
        deltas = deltas[real]
        return lambda key, x: decode(params, jax.random.choice(key, deltas)[None], x[None])[0]

    return Generator(init, loss, transform)
