"""NNX modules as networks. Each call works on a copy, so the user's module never changes."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from metajax.core.types import Tree
from metajax.models import calls, statistics
from metajax.models.network import Module
from metajax.models.own_state import State
from metajax.models.statistics import Mode

NOT_STATE = (nnx.Param, nnx.RngState, nnx.Intermediate)


def from_nnx(module: nnx.Module) -> Module:
    """The module was initialised when it was built, perhaps with pre-trained weights and statistics."""
    module = nnx.clone(module)
    graph, params, *rest = nnx.split(module, nnx.Param, ...)
    start = {name: variable.get_value() for name, (_, variable) in _own_state(module).items()}

    def run(weights: Tree, x: Tree, state: State, mode: Mode) -> tuple[Tree, State]:
        copy: Any = nnx.merge(graph, weights, *rest, copy=True)
        own, key = _own_state(copy), mode.any_key
        args, kwargs = calls.arguments(copy.__call__, x, mode.training, rngs=nnx.Rngs(key))
        for name, (_, variable) in own.items():
            variable.set_value(state[name])
        for index, (path, layer) in enumerate(list(nnx.iter_graph(copy))):
            if isinstance(layer, nnx.RngKey) and mode.training:
                layer.set_value(jax.random.split(jax.random.fold_in(key, index), layer.shape))
            if not isinstance(layer, nnx.Module):
                continue
            calls.set_flags(layer, mode.training)
            if isinstance(layer, nnx.BatchNorm):
                _override(layer, nnx.BatchNorm, partial(_normalise, _name(path), mode))
            elif isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention):
                kind = nnx.Dropout if isinstance(layer, nnx.Dropout) else nnx.MultiHeadAttention
                _override(layer, kind, partial(_in_mode, kind, mode.training))
            elif any(layer is owner for owner, _ in own.values()):
                calls.set_flags(layer, mode.measuring)
                if callable(layer):
                    _override(layer, type(layer), partial(_in_mode, type(layer), mode.measuring))
        return copy(*args, **kwargs), {name: variable.get_value() for name, (_, variable) in own.items()}

    has_norms = any(isinstance(layer, nnx.BatchNorm) for _, layer in nnx.iter_graph(module))
    return Module(lambda key, x: nnx.to_pure_dict(params), run, lambda x: dict(start), has_norms or bool(start))


def _own_state(module: nnx.Module) -> dict[str, tuple[nnx.Module, Any]]:
    """By path: each variable that is neither a weight nor a stock batch norm's, with the layer that holds it."""
    nodes = dict(nnx.iter_graph(module))
    found = {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable) and not isinstance(node, NOT_STATE):
            outwards = (nodes.get(path[:length]) for length in reversed(range(len(path))))
            owner = next(layer for layer in outwards if isinstance(layer, nnx.Module))
            if not (isinstance(owner, nnx.BatchNorm) and path[-1] in ("mean", "var")):
                found[_name(path)] = owner, node
    return found


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _override(layer: Any, stock: type, call: Callable[..., Any]) -> None:
    """Put `call` in place of `stock.__call__` for this layer. A subclass's own code still runs around it."""

    def subclass(*bases: type, **members: Any) -> type:
        return types.new_class(bases[0].__name__, bases, exec_body=lambda body: body.update(members))

    changed = subclass(stock, __call__=lambda *args, **kwargs: call(*args, **kwargs))
    object.__setattr__(layer, "__class__", changed if type(layer) is stock else subclass(type(layer), changed))


def _in_mode(kind: Any, training: bool, layer: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(kind.__call__, layer)
    return calls.call_in_mode(layer, call, call, training, *args, **kwargs)


def _normalise(
    name: str, mode: Mode, layer: Any, x: Array, use_running_average: Any = None, *, mask: Any = None
) -> Array:
    def swap(mean: Array, variance: Array) -> tuple[Array, Array]:
        old = layer.mean.get_value(), layer.var.get_value()
        layer.mean.set_value(mean)
        layer.var.set_value(variance)
        return old

    if mode.stored:
        moments = layer.mean.get_value(), layer.var.get_value()
    else:
        moments = statistics.measured(name, x, mode.mask, layer.axis, mask, layer.axis_name)
    running = swap(*statistics.marked(name, *moments))
    y = nnx.BatchNorm.__call__(layer, x, use_running_average=True)
    swap(*running)
    return y
