"""A run's network over a backbone, which is frozen, has low-rank adapters, or is trained whole."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from metajax.core.types import Model, Network, Tree
from metajax.data.classes import Classes
from metajax.methods.metric.heads import unit
from metajax.models.catalogue import Architecture
from metajax.models.wrappers import in_bfloat16, pretrained_with_low_rank, with_head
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
        body = pretrained_with_low_rank(body, model.rank, backbone.module.ADAPTED)
    network = body if outputs is None else with_head(body, outputs)
    return in_bfloat16(network) if model.bfloat16 else network


def examples_for(backbone: Backbone, model: Architecture, classes: Classes, size: int) -> Classes:
    """The classes as `network_over` takes them."""
    classes = classes.rotated(False)
    if model.tune == "frozen":
        return backbone.embedded(classes)
    return backbone.tokenised(classes, size or None) if isinstance(backbone, TextBackbone) else classes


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
