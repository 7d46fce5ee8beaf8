"""A pre-norm transformer over a set of labelled examples, of plain functions. It has no positions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.losses import ABSENT
from metajax.core.types import Tree

# At the start: a label's share of its token, and the gain on queries and keys. Chosen on validation characters.
LABEL_SCALE, FOCUS = 0.5, 1.5


class Context(NamedTuple):
    """What queries attend to."""

    memories: list[tuple[Array, Array]]  # each layer's keys and values, `[heads, n, width / heads]`
    real: Array  # bool[n]


def init(key: Array, features: int, labels: int, *, layers: int, width: int, heads: int) -> Tree:
    """It starts by copying the labels of similar examples, which it would take many steps to stumble on.

    For that, keys equal queries, the output map undoes the value map, and the answer undoes the labels' map.
    """
    keys = iter(jax.random.split(key, 2 + 3 * layers))

    def matrix(rows: int, columns: int) -> Array:
        return jax.random.normal(next(keys), (rows, columns)) / math.sqrt(rows)

    def layer() -> Tree:
        match, value = (matrix(width, width).reshape(width, heads, -1) for _ in range(2))
        return {
            "query": FOCUS * match,
            "key": FOCUS * match,
            "value": value,
            "output": 0.5 * value,
            "hidden": matrix(width, 2 * width),
            "bias": jnp.zeros(2 * width),
            "back": jnp.zeros((2 * width, width)),
        }

    label = matrix(width, labels).T
    return {
        "input": matrix(features, width),
        "label": LABEL_SCALE * math.sqrt(width) * label,
        "blank": jnp.zeros(width),
        "layers": [layer() for _ in range(layers)],
        "answer": label.T,
    }


def read(params: Tree, z: Array, labels: Array, real: Array) -> Context:
    """Let the `real` ones among the examples `z`, with their `labels`, attend to each other."""
    tokens, memories = z @ params["input"] + labels @ params["label"], []
    for layer in params["layers"]:
        keys, values = (jnp.einsum("nw,whd->hnd", _normalised(tokens), layer[name]) for name in ("key", "value"))
        memories.append((keys, values))
        tokens = _block(layer, tokens, keys, values, real)
    return Context(memories, real)


def answer(params: Tree, context: Context, z: Array) -> Array:
    """`[len(z), labels]`. Each row is computed by itself."""
    tokens = z @ params["input"] + params["blank"]
    for layer, (keys, values) in zip(params["layers"], context.memories, strict=True):
        tokens = _block(layer, tokens, keys, values, context.real)
    return tokens @ params["answer"]


def _block(layer: Tree, tokens: Array, keys: Array, values: Array, real: Array) -> Array:
    queries = jnp.einsum("mw,whd->hmd", _normalised(tokens), layer["query"])
    attention = jax.nn.softmax(jnp.where(real, queries @ keys.mT / math.sqrt(keys.shape[-1]), ABSENT))
    tokens += jnp.einsum("hmd,whd->mw", attention @ values, layer["output"])
    return tokens + jax.nn.gelu(_normalised(tokens) @ layer["hidden"] + layer["bias"]) @ layer["back"]


def _normalised(tokens: Array) -> Array:
    return jax.nn.standardize(tokens)
