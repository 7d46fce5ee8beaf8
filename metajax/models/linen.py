"""Linen modules as networks. The learner, not the module's own flags, sets batch norm and dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax.errors import ScopeParamShapeError
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Network, Tree
from metajax.models.conv4 import ConvBlock
from metajax.models.modes import mode_arguments, moments


def from_linen(module: nn.Module) -> Network:
    def init(key: Array, x: Tree) -> Tree:
        with nn.intercept_methods(partial(_set_modes, mask=None, training=False)):
            variables = module.init(key, x, **mode_arguments(module.__call__, False))
        if others := set(variables) - {"params", "batch_stats", "intermediates"}:
            raise InputError(f"Only params and batch_stats are supported, but the model has {sorted(others)}.")
        return variables.get("params", {})

    def apply(
        weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Array, Tree]:
        training = key is not None
        try:
            with nn.intercept_methods(partial(_set_modes, mask=mask, training=training)):
                outputs, measured = module.apply(
                    {"params": weights, "batch_stats": statistics or {}},
                    x,
                    rngs=key,  # every stream that has no key of its own derives from this one
                    mutable=["batch_stats"] if statistics is None else [],
                    **mode_arguments(module.__call__, training),
                )
        except ScopeParamShapeError as error:
            shape = jax.tree.map(lambda a: a.shape[1:], x)
            raise InputError(f"The weights were not made for examples of shape {shape}. {error}") from error
        return outputs, measured.get("batch_stats", statistics or {})

    return Network(init, apply)


def _set_modes(call: Callable[..., Any], args: Any, kwargs: Any, context: Any, *, mask: Any, training: bool) -> Any:
    layer = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(layer, ConvBlock):
        return call(*args, mask=mask)
    if isinstance(layer, nn.BatchNorm):
        x = args[0] if args else kwargs["x"]
        if layer.is_mutable_collection("batch_stats"):
            for name, value in zip(("mean", "var"), moments(x, mask, layer.axis), strict=True):
                layer.put_variable("batch_stats", name, value)
        # Flax refuses a flag that is given twice. The layer is a bound copy, so the user's is untouched.
        object.__setattr__(layer, "use_running_average", None)
        return call(x, use_running_average=True)
    if isinstance(layer, nn.Dropout | nn.MultiHeadDotProductAttention):
        object.__setattr__(layer, "deterministic", None)
        args = args[:1] if isinstance(layer, nn.Dropout) else args
        return call(*args, **{**kwargs, "deterministic": not training})
    return call(*args, **kwargs)
