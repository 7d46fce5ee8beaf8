"""Models made from another model. Each takes anything that `as_network` does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import adapters
from metajax.core.adapters import Pretrained
from metajax.core.errors import InputError, require_at_least
from metajax.core.types import Network, Tree
from metajax.models.factored import factored
from metajax.models.network import as_network
from metajax.models.ops.rewrite import narrowed


def starting_from(model: Any, weights: Tree) -> Network:
    """The model, with `weights` in place of a random start."""
    return as_network(model)._replace(init=lambda key, x: jax.tree.map(jnp.asarray, weights))


def with_output(model: Any, which: int | str) -> Network:
    """One of the outputs of a model that returns a tuple or a dict."""
    network = as_network(model)

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        outputs, statistics = network.apply(weights, x, **modes)
        return outputs[which], statistics

    return network._replace(apply=apply)


def flattened(model: Any) -> Network:
    """The model's outputs as `[n, width]` embeddings."""
    network = as_network(model)

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        z, statistics = network.apply(weights, x, **modes)
        if isinstance(z, tuple | list | dict):
            raise InputError("An embedding is one array. Choose it with metajax.models.with_output(model, 0).")
        return z.reshape(len(z), -1), statistics

    return network._replace(apply=apply)


def tempered(model: Any) -> Network:
    """An embedding whose squared distances are divided by √width.

    Between wide embeddings they start in the hundreds, and as logits they make training first shrink the features.
    """
    network = flattened(model)

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        z, statistics = network.apply(weights, x, **modes)
        return z * z.shape[1] ** -0.25, statistics

    return network._replace(apply=apply)


def with_head(model: Any, outputs: int) -> Network:
    """An embedding and a linear head that starts at zero: `{"embedding": ..., "head": ...}`."""
    require_at_least(1, outputs=outputs)
    body = flattened(model)

    def init(key: Array, x: Tree) -> Tree:
        weights = body.init(key, x)
        width = jax.eval_shape(body.apply, weights, x)[0].shape[1]
        return {"embedding": weights, "head": {"kernel": jnp.zeros((width, outputs)), "bias": jnp.zeros(outputs)}}

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        z, statistics = body.apply(weights["embedding"], x, **modes)
        return z @ weights["head"]["kernel"] + weights["head"]["bias"], statistics

    return body._replace(init=init, apply=apply)


def with_adapters(model: Any, adapter: adapters.Adapter) -> Network:
    """The model with an adapter's parameters as weights of its own: `{"base": ..., "adapters": ...}`."""
    base = as_network(model)

    def init(key: Array, x: Tree) -> Tree:
        weights = base.init(key, x)
        attached, chosen = adapters.attach(adapter, base, weights, x)
        start = attached.init(jax.random.fold_in(key, 1), chosen) if attached.init else chosen
        return {"base": weights, "adapters": start}

    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        attached, chosen = adapters.attach(adapter, base, weights["base"], x)
        merged = adapters.fill(weights["base"], attached.merge(chosen, weights["adapters"]))
        return factored(base.apply)(merged, x, **modes)

    return base._replace(init=init, apply=apply)


def pretrained_with_low_rank(network: Network, rank: int, where: str) -> Network:
    """Its weights are frozen, get adapters, and are not stored: `{"base": Pretrained, "adapters": ...}`."""

    def apply(weights: Pretrained, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return network.apply(weights.weights, x, **modes)

    base = network._replace(init=lambda key, x: Pretrained(network.init(key, x)), apply=apply)
    adapted = with_adapters(base, adapters.low_rank(rank, f"weights/{where}"))

    def init(key: Array, x: Tree) -> Tree:
        weights = adapted.init(key, x)
        return {**weights, "adapters": weights["adapters"].weights}  # which mirror the base, but are no part of it

    def apply_adapted(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return adapted.apply({**weights, "adapters": Pretrained(weights["adapters"])}, x, **modes)

    return network._replace(init=init, apply=jax.jit(apply_adapted, inline=True))


def in_bfloat16(model: Any) -> Network:
    """Convolutions and matrix products in bfloat16. Weights, statistics and all other sums stay float32."""
    network = as_network(model)
    return network._replace(apply=jax.jit(narrowed(network.apply), inline=True))
