"""One calling convention for Linen, NNX and plain-function models."""

import inspect
from typing import Any

import jax
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Model, Network, Tree
from metajax.models.ops.rewrite import tuned


def as_network(model: Any) -> Network:
    """Wrap a Linen module, an NNX module or a `Model`, with the tuned CPU kernels swapped in."""
    if isinstance(model, Network):
        return model
    init, apply = _from_functions(model) if isinstance(model, Model) else _from_flax(model)
    # An inlined jit traces the model once per shape, and still shows its equations to the caller.
    return Network(init, jax.jit(tuned(apply), inline=True))


def _from_functions(model: Model) -> Network:
    takes_key = "key" in inspect.signature(model.apply).parameters

    def apply(
        weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Array, Tree]:
        return (model.apply(weights, x, key=key) if takes_key else model.apply(weights, x)), {}

    return Network(model.init, apply)


def _from_flax(model: Any) -> Network:
    import metajax.models.linen as linen

    if isinstance(model, linen.nn.Module):
        return linen.from_linen(model)
    import metajax.models.nnx as nnx

    if isinstance(model, nnx.nnx.Module):
        return nnx.from_nnx(model)
    raise InputError(f"A model is a Flax Linen or NNX module, or a metajax.Model(init, apply), not {model!r}.")
