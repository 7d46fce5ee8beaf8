"""A run's network over a backbone, which is frozen, has low-rank adapters, or is trained whole."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.adapters import Pretrained, low_rank
from metajax.core.types import Model, Network, Tree
from metajax.data.classes import Classes
from metajax.methods.metric.heads import unit
from metajax.models.catalogue import Architecture
from metajax.models.wrappers import in_bfloat16, with_adapters, with_head
from metajax.runs.backbones.base import Backbone
from metajax.runs.backbones.loading import load
from metajax.runs.backbones.texts import TextBackbone

LENGTH = 10**0.5  # of an embedding, so that a squared distance is 20 cosines, as sentence encoders are trained

# One run asks for its backbone many times.
loaded = functools.lru_cache(maxsize=1)(load)


def network_over(backbone: Backbone, model: Architecture, outputs: int | None) -> Network:
    """It starts as the backbone's own directions. Over a frozen one, it is a linear map of ready embeddings."""
    body: Any = _linear_map() if model.tune == "frozen" else _directions(backbone.model)
    if model.tune == "lora":
        body = with_low_rank(body, backbone, model.rank)
    network = body if outputs is None else with_head(body, outputs)
    return in_bfloat16(network) if model.bfloat16 else network


def examples_for(backbone: Backbone, model: Architecture, classes: Classes, size: int) -> Classes:
    """The classes as `network_over` takes them."""
    if model.tune == "frozen":
        return backbone.embedded(classes.rotated(False))
    return backbone.tokenised(classes, size or None) if isinstance(backbone, TextBackbone) else classes


def with_low_rank(network: Network, backbone: Backbone, rank: int) -> Network:
    """The network of the backbone's weights, which become `{"base": Pretrained, "adapters": ...}`."""

    def apply(weights: Pretrained, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return network.apply(weights.weights, x, **modes)

    base = network._replace(init=lambda key, x: Pretrained(network.init(key, x)), apply=apply)
    adapted = with_adapters(base, low_rank(rank, f"weights/{backbone.module.ADAPTED}"))

    def init(key: Array, x: Tree) -> Tree:
        weights = adapted.init(key, x)
        return {**weights, "adapters": weights["adapters"].weights}  # which mirror the base, but are no part of it

    def apply_adapted(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        return adapted.apply({**weights, "adapters": Pretrained(weights["adapters"])}, x, **modes)

    return network._replace(init=init, apply=jax.jit(apply_adapted, inline=True))


def _directions(network: Network) -> Network:
    def apply(weights: Tree, x: Tree, **modes: Any) -> tuple[Array, Tree]:
        z, statistics = network.apply(weights, x, **modes)
        return LENGTH * unit(z), statistics

    return network._replace(apply=apply)


def _linear_map() -> Model:
    return Model(
        init=lambda key, z: {"map": jnp.zeros((z.shape[1], z.shape[1]))},
        apply=lambda weights, z: LENGTH * (unit(z) + unit(z) @ weights["map"]),
    )
