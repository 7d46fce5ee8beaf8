"""The benchmark's networks in plain Flax, as a user would write them."""

import flax.linen as nn
import jax.numpy as jnp
from workloads import HEADS, WAYS, WORDS, Network, Workload


class StockConv4(nn.Module):
    shape: Workload

    @nn.compact
    def __call__(self, x, train=False):
        for _ in range(4):
            x = nn.Conv(self.shape.filters, (3, 3), 1 if self.shape.pooled else 2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
            x = nn.max_pool(x, (2, 2), (2, 2)) if self.shape.pooled else x
        return nn.Dense(self.shape.ways)(x.reshape(len(x), -1) if self.shape.pooled else x.mean((1, 2)))


class Transformer(nn.Module):
    shape: Network

    @nn.compact
    def __call__(self, tokens):
        width = self.shape.width
        x, causal = nn.Embed(WORDS, width)(tokens), nn.make_causal_mask(tokens[0], dtype=bool)
        for _ in range(self.shape.layers):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=causal[None])
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.Dense(WORDS)(nn.LayerNorm()(x))


class Sine(nn.Module):
    shape: Network

    @nn.compact
    def __call__(self, x):
        for _ in range(self.shape.layers):
            x = jnp.sin(nn.Dense(self.shape.width)(x))
        return nn.Dense(3)(x)


class Lstm(nn.Module):
    shape: Network

    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(nn.OptimizedLSTMCell(self.shape.width))(nn.Embed(WORDS, self.shape.width)(tokens))
        return nn.Dense(WAYS)(x[:, -1])


class GroupNormed(nn.Module):
    shape: Network

    @nn.compact
    def __call__(self, x):
        for block in range(1, self.shape.layers + 1):
            x = nn.relu(nn.GroupNorm(4)(nn.Conv(block * self.shape.width, (5, 5))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(WAYS)(x.reshape(len(x), -1))
