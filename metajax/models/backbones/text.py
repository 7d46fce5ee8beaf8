"""A transformer over tokens: an encoder such as BERT, or a causal language model."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError
from metajax.models.backbones.tokens import FEWEST_OF_A_TEXT, PADDING, PackedTexts, Tokeniser
from metajax.models.backbones.transformer import HIDDEN, Block, Memory, Shape, norm

FARTHEST = 128  # tokens apart, beyond which relative positions are all alike


class TextTransformer(nn.Module):
    """The embedding of each text: the mean of its tokens' last states, or its first or last token's."""

    ADAPTED = "block*"  # the layers that get low-rank adapters

    preprocessing: Tokeniser
    shape: Shape
    words: int
    context: int  # the most tokens that it can tell apart by position
    pooling: Literal["mean", "first", "last"] = "mean"
    causal: bool = False
    distances: int = 0  # buckets of relative positions (Raffel et al. 2020)
    filler: int | None = None  # a token that it was trained to see in place of padding, up to the full context
    projected: bool = False  # whether a linear layer follows the pooling
    sharpness: float = 20  # the logits for a cosine of 1, as sentence encoders are usually trained

    @property
    def width(self) -> int:
        return self.shape.width

    def __call__(self, x: Array | PackedTexts) -> Array:
        """`[n, width]` from `[n, size]` tokens, or `[rows, slots, width]` from packed ones."""
        if isinstance(x, PackedTexts):
            return self._pooled(*x, x.slots.shape[1] // FEWEST_OF_A_TEXT)
        self._require_fitting(x)
        if self.filler is not None:
            x = jnp.pad(x, ((0, 0), (0, self.context - x.shape[1])), constant_values=PADDING)
            x = jnp.where(x == PADDING, self.filler, x)
        return self._pooled(x, jnp.where(x == PADDING, PADDING, 0), 1)[:, 0]

    def _require_fitting(self, x: Array) -> None:
        if x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer):
            raise InputError(f"This backbone takes the [n, size] tokens of `tokenise`, not {x.dtype}{list(x.shape)}.")
        if x.shape[1] > self.context:
            raise InputError(f"This backbone takes at most {self.context} tokens, not {x.shape[1]}.")

    def _pooled(self, tokens: Array, slots: Array, count: int) -> Array:
        together, earlier = slots[:, :, None] == slots[:, None], jnp.tri(slots.shape[1], dtype=bool)
        positions = (together & earlier).sum(-1) - 1
        states, _ = self.read(tokens, positions, together & earlier if self.causal else together)
        members = slots[:, None] == jnp.arange(count)[:, None]
        if self.pooling != "mean":
            members &= positions[:, None] == (0 if self.pooling == "first" else members.sum(-1, keepdims=True) - 1)
        return jnp.matmul(members / members.sum(-1, keepdims=True).clip(1), states, precision="highest")

    def next_tokens(self, x: Array) -> Array:
        """`[n, size, words]`: the logits of what follows each of `[n, size]` tokens."""
        self._require_fitting(x)
        visible = jnp.tri(x.shape[1], dtype=bool) & (x != PADDING)[:, None]
        return self.logits(self.read(x, visible.sum(-1) - 1, visible)[0])

    def logits(self, states: Array) -> Array:
        weights = self.variables["params"]
        return states @ weights.get("output", weights["words"]).T

    @nn.compact
    def read(
        self, tokens: Array, positions: Array, visible: Array, memories: Sequence[Memory] = ()
    ) -> tuple[Array, list[Memory]]:
        """Each token's last state, and each layer's memory. `visible` is `bool[rows, tokens, keys]`."""
        shape, start = self.shape, nn.initializers.normal(0.02)
        x = jnp.take(self.param("words", start, (self.words, shape.width)), tokens, 0, mode="clip")
        if not shape.frequencies:
            x += jnp.take(self.param("positions", start, (self.context, shape.width)), positions, 0, mode="clip")
        offsets = jnp.where(visible, 0.0, HIDDEN)[:, None]
        if self.distances:
            by_distance = self.param("distances", start, (self.distances, shape.heads))
            offsets += jax.nn.one_hot(_buckets(tokens.shape[1], self.distances), self.distances).dot(by_distance).T
        x, own = x if shape.norm_first else norm(shape, "norm")(x), []
        for i in range(shape.depth):
            x, memory = Block(shape, name=f"block{i}")(x, offsets, positions, memories[i] if memories else None)
            own.append(memory)
        x = norm(shape, "norm")(x) if shape.norm_first else x
        return nn.Dense(shape.width, name="projection")(x) if self.projected else x, own


def _buckets(size: int, count: int) -> np.ndarray:
    """`[keys, queries]`. Near distances have a bucket each, and far ones share theirs on a logarithmic scale."""
    after, near = np.arange(size)[:, None] - np.arange(size), count // 4
    far = near + np.log2(np.abs(after).clip(near) / near) / np.log2(FARTHEST / near) * near
    return (after > 0) * 2 * near + np.where(np.abs(after) < near, np.abs(after), far.astype(int).clip(0, 2 * near - 1))
