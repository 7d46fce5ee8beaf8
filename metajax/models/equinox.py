"""Equinox modules as networks. By Equinox's convention a module takes one example, so it is mapped over the batch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core import adapters
from metajax.core.batches import leading_size
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models import calls, statistics
from metajax.models.network import Module
from metajax.models.own_state import State
from metajax.models.statistics import Mode


def from_equinox(model: Any, state: eqx.nn.State | None = None) -> Module:
    """A stateful model comes with its `state`, as `eqx.nn.make_with_state` returns them."""
    try:
        first = eqx.nn.State(model) if state is None else state
    except ValueError as error:
        raise InputError("This Equinox model has state. Pass the pair (model, state) as the model.") from error
    stateful = bool(_layers(model, eqx.nn.StateIndex))
    weights, static = eqx.partition(eqx.nn.delete_init_state(model), eqx.is_inexact_array)
    norms = _layers(model, eqx.nn.BatchNorm)
    own = {
        name: index
        for name, index in _layers(model, eqx.nn.StateIndex).items()
        if not any(adapters.matches(name, norm) for norm in norms)
    }
    axis_name = _axis_name(model)

    def flat(state: eqx.nn.State) -> State:
        values = {name: state.get(index) for name, index in own.items()}
        return dict(zip(adapters.paths(values), jax.tree.leaves(values), strict=True))

    def holding(values: State) -> eqx.nn.State:
        state = jax.tree.map(lambda leaf: leaf, first)  # `set` uses a state up
        for name, index in own.items():
            old = {name: state.get(index)}
            leaves = [
                values[path].astype(leaf.dtype)
                for path, leaf in zip(adapters.paths(old), jax.tree.leaves(old), strict=True)
            ]
            state = state.set(index, jax.tree.unflatten(jax.tree.structure(old), leaves)[name])
        return state

    def run(weights: Tree, x: Tree, state: State, mode: Mode) -> tuple[Tree, State]:
        model = _in_mode(eqx.combine(weights, static), mode)

        def one_example(x: Tree, key: Array) -> tuple[Tree, State]:
            offered = {"key": key, **({"state": holding(state)} if stateful else {})}
            args, kwargs = calls.arguments(model.__call__, x, mode.training, **offered)
            if not stateful:
                return model(*args, **kwargs), {}
            outputs, new = model(*args, **kwargs)
            return outputs, flat(new)

        count = leading_size(x, "Each input needs one row per example.")
        keys = jax.random.split(mode.any_key, count) if mode.training else mode.any_key
        return jax.vmap(one_example, (0, 0 if mode.training else None), (0, None), axis_name)(x, keys)

    trained = all(_has_trained(norm, first) for norm in norms.values())
    return Module(lambda key, x: weights, run, lambda x: flat(first), stateful and trained)


class _Norm(eqx.nn.StatefulLayer):
    """A stock batch norm, with the statistics that the learner chooses."""

    stock: Any
    name: str = eqx.field(static=True)
    mode: Any = eqx.field(static=True)  # a function, since a static field must not hold arrays

    def __call__(self, x: Array, state: eqx.nn.State, *, key: Any = None, inference: Any = None) -> Any:
        stock, mode = self.stock, self.mode()
        if mode.stored:
            moments = _running(stock, state)
        else:
            moments = statistics.measured(self.name, x, mode.mask, 0, axis_name=stock.axis_name)
        mean, variance = (_by_channel(a, x) for a in statistics.marked(self.name, *moments))
        y = ((x - mean) * lax.rsqrt(variance + stock.eps)).astype(x.dtype)
        if stock.channelwise_affine:
            y = y * _by_channel(stock.weight, x) + _by_channel(stock.bias, x)
        return y, state


def _in_mode(model: Any, mode: Mode) -> Any:
    """The model is a fresh copy, so its flags can be set in place."""
    for layer in _modules(model):
        holds_state = any(isinstance(child, eqx.nn.StateIndex) for child in _children(layer))
        calls.set_flags(layer, mode.measuring if holds_state else mode.training)
    names = iter(_layers(model, eqx.nn.BatchNorm))

    def is_norm(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    return jax.tree.map(
        lambda node: _Norm(node, next(names), lambda: mode) if is_norm(node) else node, model, is_leaf=is_norm
    )


def _running(norm: Any, state: eqx.nn.State) -> tuple[Array, Array]:
    if norm.mode == "ema":
        return state.get(norm.ema_state_index)
    seen = 1 - norm.momentum ** state.get(norm.batch_counter)
    mean, variance = state.get(norm.batch_state_index)
    return mean / seen, variance / seen


def _has_trained(norm: Any, state: eqx.nn.State) -> bool:
    return bool(jnp.all(~state.get(norm.ema_first_time_index) if norm.mode == "ema" else state.get(norm.batch_counter)))


def _axis_name(model: Any) -> Any:
    """The name that the model's layers give to the batch axis."""
    names = {layer.axis_name for layer in _modules(model) if getattr(layer, "axis_name", None) is not None}
    if len(names) > 1 or any(isinstance(name, tuple) for name in names):
        raise InputError(f"The model's layers must share one axis_name, that of the batch, but they have {names}.")
    return names.pop() if names else "batch"


def _layers(model: Any, kind: type) -> dict[str, Any]:
    found = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, kind))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): node for path, node in found if isinstance(node, kind)
    }


def _children(layer: Any) -> list[Any]:
    found = jax.tree.leaves(layer, is_leaf=lambda node: node is not layer and isinstance(node, eqx.Module))
    return [node for node in found if isinstance(node, eqx.Module)]


def _modules(layer: Any) -> list[Any]:
    return [layer, *(module for child in _children(layer) for module in _modules(child))]


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *(1,) * (x.ndim - 1))
