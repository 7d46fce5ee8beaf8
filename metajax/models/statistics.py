"""Batch norm's statistics: measuring them on one batch, and using them on another.

A layer only marks its statistics. They are collected from the traced program, or replaced in it, so each call of a
layer has its own, under any framework's scan, remat or vmap.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from metajax.core import adapters, tracing
from metajax.core.batches import as_column
from metajax.core.errors import InputError
from metajax.core.types import Tree

MARK, FOLDED = "statistics of ", "folded rows of "


class Mode(NamedTuple):
    """What one pass of a model is for."""

    key: Array | None = None  # dropout is on exactly when there is one
    mask: Array | None = None  # bool[n]: the rows that count in statistics
    measuring: bool = True  # whether stateful layers learn from this batch
    stored: bool = False  # whether batch norm uses the running statistics that the model came with

    @property
    def training(self) -> bool:
        return self.key is not None

    @property
    def any_key(self) -> Array:
        """For a layer that is random in testing too, which then always draws the same."""
        return jax.random.key(0) if self.key is None else self.key


def marked(layer: str, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The statistics that the layer must use in place of these."""
    return checkpoint_name(mean, f"{MARK}{layer}/mean"), checkpoint_name(variance, f"{MARK}{layer}/var")


def measured(
    layer: str, x: Array, rows: Array | None, features: Any = -1, where: Any = None, axis_name: Any = None
) -> tuple[Array, Array]:
    """A stock batch norm's mean and variance, over the `rows` that are real and the entries that it keeps itself."""
    try:
        mapped = None if axis_name is None else lax.axis_size(axis_name)
    except NameError:  # it names an axis over devices, which one task does not have
        mapped = axis_name = None
    if rows is not None:
        if mapped == len(rows):
            rows = rows[lax.axis_index(axis_name)]
        elif len(x) % len(rows):
            raise _unknown_rows(layer)
        elif len(x) > len(rows):  # time or space has been folded into the batch axis
            rows = checkpoint_name(jnp.repeat(rows, len(x) // len(rows)), f"{FOLDED}{layer}")
        where = as_column(rows, x.ndim) & (True if where is None else jnp.asarray(where, bool))
    return moments(x, where, features, axis_name)


def moments(x: Array, where: Any = None, features: Any = -1, axis_name: Any = None) -> tuple[Array, Array]:
    """The mean and variance of each feature, over the entries that `where` keeps."""
    kept = np.atleast_1d(features) % x.ndim
    axes = tuple(axis for axis in range(x.ndim) if axis not in kept)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    where = None if where is None else jnp.broadcast_to(jnp.asarray(where, bool), x.shape)

    def average(a: Array) -> Array:
        if axis_name is None:
            return a.mean(axes, where=where, keepdims=True)
        total, count = (each.sum(axes, where=where, keepdims=True) for each in (a, jnp.ones_like(a)))
        return lax.psum(total, axis_name) / lax.psum(count, axis_name)

    mean = average(x)
    # Centring on a constant is as exact as centring on the mean, and saves a pass in every derivative.
    centre = lax.stop_gradient(mean)
    variance = average(jnp.square(x - centre)) - jnp.square(mean - centre)
    return mean.squeeze(axes), variance.squeeze(axes)


def exchanged(function: Callable[[], Tree], given: Tree | None) -> tuple[Tree, Tree]:
    """The function's result and its marked statistics, by layer. If any are `given`, they are used instead."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    equations = list(tracing.equations(program.jaxpr))
    _require_rows_in_order(equations)
    names, calls = [], Counter[str]()
    for name in _marks(equations):
        layer, _, statistic = name.rpartition("/")
        calls[name] += 1
        names.append(name if calls[name] == 1 else f"{layer}/{statistic}{calls[name]}")
    planted = None
    if given is not None:
        by_name = dict(zip(adapters.paths(given), jax.tree.leaves(given), strict=True))
        if missing := [name for name in names if name not in by_name]:
            raise InputError(f"The statistics lack {missing[0]}. Are they another model's?")
        planted = [by_name[name] for name in names]
    outputs, used = _exchange(program, [], planted)
    by_layer: Tree = {}
    for name, value in zip(names, used, strict=True):
        *layers, statistic = name.split("/")
        functools.reduce(lambda tree, layer: tree.setdefault(layer, {}), layers, by_layer)[statistic] = value
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), by_layer


def _exchange(program: Any, arguments: list[Any], planted: list[Array] | None) -> tuple[list[Any], list[Array]]:
    used: list[Array] = []

    def rule(equation: Any, operands: list[Any], run: tracing.Run) -> list[Any]:
        if names := _marks([equation]):
            value = operands[0] if planted is None else planted[len(used)]
            if value.shape != operands[0].shape:
                raise InputError(f"{names[0]} has a statistic for each example, which no other batch can use.")
            used.append(value.astype(operands[0].dtype))
            return used[-1:]
        if not (names := _marks(tracing.equations_inside(equation))):
            return run(operands)
        if not tracing.can_enter(equation):
            raise InputError(
                f"The batch norm {names[0].rpartition('/')[0]} is inside a {equation.primitive.name}, where its "
                "statistics cannot be reached. Move it out, or use another kind of norm."
            )
        results, inside = tracing.enter(equation, operands, _exchange, planted and planted[len(used) :][: len(names)])
        used.extend(inside)
        return results

    return tracing.interpret(program, arguments, rule), used


def _marks(equations: Any, prefix: str = MARK) -> list[str]:
    names = (equation.params["name"] for equation in equations if equation.primitive.name == "name")
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _require_rows_in_order(equations: list[Any]) -> None:
    """A reshape keeps each example's rows together. After a join or a transposition, they could be anywhere."""

    def reorders(equation: Any) -> bool:
        name, params = equation.primitive.name, equation.params
        return (name == "concatenate" and params["dimension"] == 0) or (
            name == "transpose" and params["permutation"][0]
        )

    if (folded := _marks(equations, FOLDED)) and any(map(reorders, equations)):
        raise _unknown_rows(folded[0])


def _unknown_rows(layer: str) -> InputError:
    return InputError(
        f"The batch has padding, but the batch norm {layer} does not have the examples along its first axis, so "
        "padding would change its statistics. Keep the examples first, or use episodes with no mask."
    )
