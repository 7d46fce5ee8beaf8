"""A small encoder for a sentence with a word left out."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class ClozeEncoder(nn.Module):
    """Embeds `int[n, length]` tokens that are centred on the blank and padded with 0.

    The embedding joins the topic, a weighted mean of all the words, with the grammar, read from the
    `neighbours` on each side of the blank.
    """

    vocabulary: int = 10_001  # Penn Treebank's words, padding and the blank
    width: int = 128
    neighbours: int = 2
    dropout: float = 0.1

    @nn.compact
    def __call__(self, tokens: Array, train: bool = False) -> Array:
        tokens, centre = tokens.astype(jnp.int32), tokens.shape[1] // 2
        words = nn.Embed(self.vocabulary, self.width, name="words")(tokens)
        nearness = self.param("nearness", nn.initializers.ones, tokens.shape[1:])
        weights = nn.Dropout(self.dropout, deterministic=not train)(nearness * (tokens != 0))
        topic = jnp.einsum("nl,nlw->nw", weights, words) / jnp.sqrt((tokens != 0).sum(1, keepdims=True) + 1)
        around = words[:, centre - self.neighbours : centre + self.neighbours + 1].reshape(len(tokens), -1)
        return jnp.concatenate([topic, nn.tanh(nn.Dense(self.width // 2, name="grammar")(around))], 1)
