"""Matching Networks (Vinyals et al. 2016).

ŷ = Σᵢ softmaxᵢ(s·cos(f(x), g(xᵢ)))·yᵢ,  with a learned scale s, since raw cosines train badly.

Full Context Embeddings make both sides depend on the support set:
    g(xᵢ) = h→ᵢ + h←ᵢ + g′(xᵢ), from a bidirectional LSTM;
    f(x) = h_K, where r = Σᵢ softmaxᵢ(h·g(xᵢ))·g(xᵢ),  (ĥ, c) = LSTM(f′(x), [h, r], c),  h = ĥ + f′(x).
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import losses
from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Tree
from metajax.methods.metric.embedding_method import DEFAULTS, EmbeddingMethod
from metajax.methods.metric.heads import Head, unit
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.recipe import Task, by_kind
from metajax.models.lstm_cell import cell, init_cell


def matching(
    model: Any, scale: float = 10.0, full_context: bool = False, reads: int = 3, **options: Any
) -> MetricLearner:
    """Attend over the support examples. `reads` is K. `options`, such as `fine_tune`, go to `metric_based`."""
    require_at_least(1, reads=reads)
    if scale <= 0:
        raise InputError(f"scale must be above 0, not {scale}.")

    def init(key: Array, width: int) -> Tree:
        inputs = {"forward": 2, "backward": 2, "reader": 3} if full_context else {}
        cells = {
            name: init_cell(jax.random.fold_in(key, i), n * width, width) for i, (name, n) in enumerate(inputs.items())
        }
        return {"log_scale": jnp.log(scale), **cells}

    def fit(params: Tree, z: Array, labels: Array) -> Tree:
        real = (labels != 0).any(1)
        if full_context:
            z = z + _scan(params["forward"], z, real, False) + _scan(params["backward"], z, real, True)
        return z, labels, real

    def logits(params: Tree, summary: Tree, queries: Array) -> Array:
        z, labels, real = summary
        if full_context:
            queries = _read(params["reader"], z, real, queries, reads)
        cosines = unit(queries) @ unit(z).T
        attention = jax.nn.softmax(losses.hide_absent(jnp.exp(params["log_scale"]) * cosines, real))
        return jnp.log(jnp.maximum(attention @ labels, 1e-30))

    return metric_based(model, Head(fit, logits, init, transductive=False), **options)


def _scan(params: Tree, z: Array, real: Array, reverse: bool) -> Array:
    """An LSTM's output at each support example. It passes over padding."""

    def step(state: Tree, example: Tree) -> tuple[Tree, Array]:
        (memory, output), (x, is_real) = state, example
        state = optax.tree.where(is_real, cell(params, memory, x[:, None], output), state)
        return state, state[1][:, 0]

    return lax.scan(step, (jnp.zeros_like(z[:1].T),) * 2, (z, real), reverse=reverse)[1]


def _read(params: Tree, support: Array, real: Array, queries: Array, reads: int) -> Array:
    def step(state: Tree, _: None) -> tuple[Tree, None]:
        memory, h = state
        read = jax.nn.softmax(losses.hide_absent(h @ support.T, real)) @ support
        memory, output = cell(params, memory, queries.T, h.T, read.T)
        return (memory, output.T + queries), None

    return lax.scan(step, (jnp.zeros_like(queries.T), queries), length=reads)[0][1]


class Matching(EmbeddingMethod, frozen=True):
    """Attend over the support examples."""

    name = "matching"
    title = "Matching Networks"
    defaults = by_kind(DEFAULTS, characters={"steps": 1_200})

    full_context: bool = False

    def learner(self, task: Task) -> MetricLearner:
        return matching(task.network(None), full_context=self.full_context, norm=self.norm)
