"""NNX modules as networks. Each call works on a copy, so the user's module never changes."""

import types
from typing import Any

import jax
from flax import nnx
from jax import Array

from metajax.core.types import Network, Tree
from metajax.models.modes import mode_arguments, moments


def from_nnx(module: nnx.Module) -> Network:
    graph, params, *rest = nnx.split(nnx.clone(module), nnx.Param, ...)

    def apply(
        weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Array, Tree]:
        copy: Any = nnx.merge(graph, weights, *rest, copy=True)
        used = dict(statistics or {})
        for index, (path, layer) in enumerate(nnx.iter_graph(copy)):
            if isinstance(layer, nnx.BatchNorm):
                _set_statistics(layer, "/".join(map(str, path)), used, mask, measure=statistics is None)
            elif isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention):
                _set_dropout(layer, key is not None)
            elif isinstance(layer, nnx.RngKey) and key is not None:
                layer[...] = jax.random.split(jax.random.fold_in(key, index), layer.shape)
        return copy(x, **mode_arguments(copy.__call__, key is not None)), used

    # The module was initialised when it was built, perhaps with pre-trained weights.
    return Network(lambda key, x: nnx.to_pure_dict(params), apply)


def _override_call(layer: Any, call: Any) -> None:
    kind = type(layer)
    object.__setattr__(
        layer, "__class__", types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(__call__=call))
    )


def _set_statistics(layer: Any, name: str, used: dict[str, Tree], mask: Any, measure: bool) -> None:
    stock = type(layer).__call__

    def call(self: Any, x: Array, *_: Any, **__: Any) -> Array:
        # Stock NNX stops the gradient into stored statistics; the queries' loss needs it.
        if measure:
            used[name] = dict(zip(("mean", "var"), moments(x, mask, self.axis), strict=True))
        self.mean.set_value(used[name]["mean"])
        self.var.set_value(used[name]["var"])
        return stock(self, x, use_running_average=True)

    _override_call(layer, call)


def _set_dropout(layer: Any, training: bool) -> None:
    stock = type(layer).__call__
    _override_call(layer, lambda *args, **kwargs: stock(*args, **{**kwargs, "deterministic": not training}))
