"""The transformer (Vaswani et al. 2017) that all pretrained ones here share. A checkpoint chooses its `Shape`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError

HIDDEN = -1e30  # added to the score of a key that may not be seen. It is finite, so padding gives no NaN
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}
Memory = tuple[Array, Array]  # one layer's keys and values, `[rows, heads, tokens, width of a head]`


class Shape(NamedTuple):
    width: int
    depth: int
    heads: int
    hidden: int  # outputs of the layer that expands, with the gates if there are any
    epsilon: float
    activation: str = "gelu"
    gated: bool = False  # the first half of the hidden units, once activated, multiplies the second
    norm_first: bool = True  # or else a norm follows each sum, as in BERT
    rms: bool = False  # whether norms only rescale
    bias: bool = True
    key_heads: int = 0  # if heads share their keys and values
    frequencies: tuple[float, ...] = ()  # of rotary positions (Su et al. 2021), in radians for each token

    def checked(self) -> "Shape":
        if self.activation not in ACTIVATIONS:
            raise InputError(f"The activation {self.activation} is not supported, only {', '.join(ACTIVATIONS)}.")
        return self


class Block(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(
        self,
        x: Array,
        offsets: Array | None = None,
        positions: Array | None = None,
        memory: Memory | None = None,
        kept: int | None = None,
    ) -> tuple[Array, Memory]:
        """The `[rows, tokens, width]` outputs, or the first `kept` of each row, and what later tokens attend to.

        Args:
            offsets: `[rows, 1 or heads, tokens, keys]`, added to the scores of the attention.
            memory: of one row of earlier tokens, whose keys come before each row's own.
        """
        shape, first, second = self.shape, norm(self.shape, "norm1"), norm(self.shape, "norm2")
        y = first(x) if shape.norm_first else x
        attended, memory = attention(shape, y[:, :kept], y, offsets, positions, memory)
        x = x[:, :kept] + attended
        if shape.norm_first:
            return x + feed_forward(shape, second(x)), memory
        x = first(x)
        return second(x + feed_forward(shape, x)), memory


def norm(shape: Shape, name: str) -> nn.Module:
    return (nn.RMSNorm if shape.rms else nn.LayerNorm)(shape.epsilon, name=name)


def attention(
    shape: Shape,
    askers: Array,
    x: Array,
    offsets: Array | None = None,
    positions: Array | None = None,
    memory: Memory | None = None,
) -> tuple[Array, Memory]:
    size, key_heads = shape.width // shape.heads, shape.key_heads or shape.heads

    def by_head(name: str, tokens: Array, heads: int) -> Array:
        y = nn.Dense(heads * size, shape.bias, name=name)(tokens)
        return y.reshape(*tokens.shape[:2], heads, size).swapaxes(1, 2)

    query = by_head("query", askers, shape.heads) * size**-0.5
    key, value = by_head("key", x, key_heads), by_head("value", x, key_heads)
    if shape.frequencies:
        assert positions is not None
        angles = positions[:, None, :, None] * jnp.array(shape.frequencies)
        query, key = _rotated(query, angles), _rotated(key, angles)
    own = key, value
    if memory:
        key, value = (jnp.concatenate([old.repeat(len(x), 0), new], 2) for old, new in zip(memory, own, strict=True))
    # Heads that share their keys are more queries of one head.
    scores = (query.reshape(len(x), key_heads, -1, size) @ key.mT).reshape(*query.shape[:3], -1)
    shares = nn.softmax(scores if offsets is None else scores + offsets)
    attended = (shares.reshape(len(x), key_heads, -1, key.shape[2]) @ value).reshape(query.shape)
    return nn.Dense(shape.width, shape.bias, name="output")(attended.swapaxes(1, 2).reshape(askers.shape)), own


def feed_forward(shape: Shape, x: Array) -> Array:
    activation, half = ACTIVATIONS[shape.activation], shape.hidden // 2
    y = nn.Dense(shape.hidden, shape.bias, name="expand")(x)
    y = activation(y[..., :half]) * y[..., half:] if shape.gated else activation(y)
    return nn.Dense(shape.width, shape.bias, name="contract")(y)


def _rotated(x: Array, angles: Array) -> Array:
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
