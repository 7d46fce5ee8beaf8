"""Swap the convolutions, max-pools, sines and products of any traced function for faster ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from metajax.models.ops.conv import Geometry, conv, conv_p, on_cpu
from metajax.models.ops.pool import max_pool
from metajax.models.ops.sine import cosine, sine

LARGEST_POOL = 8  # taps along one axis; XLA's own reduction is faster beyond
FEWEST_SINES = 256  # below this, checking their range costs more than is saved


Choice = Callable[[Any], Callable[..., Array] | None]  # an equation's replacement, if it has one


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays with the same values, and much faster derivatives."""
    choices = {"conv_general_dilated": _choose_conv, "reduce_window_max": _choose_pool}
    return _swapped(function, choices | {"sin": _choose_wave, "cos": _choose_wave})


def as_matrices(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with each product's axes merged into those of matrices, on a CPU.

    XLA's own way there transposes an operand for each derivative, and does that one number at a time.
    """
    return _swapped(function, {"dot_general": _choose_matrices}) if on_cpu() else function


def narrowed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with bfloat16 operands in its float32 products, but for those that name a precision."""
    return _swapped(function, dict.fromkeys(("conv_general_dilated", "dot_general", conv_p.name), _choose_bfloat16))


def _swapped(function: Callable[..., Any], choices: dict[str, Choice]) -> Callable[..., Any]:
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args, **kwargs)
        outputs = core.jaxpr_as_fun(_rewrite(program, choices))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _rewrite(value: Any, choices: dict[str, Choice]) -> Any:
    """Rewrite a program, or the programs in a parameter of `jit`, `scan`, `cond` or `checkpoint`."""
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_rewrite_equation(equation, choices) for equation in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewrite(value.jaxpr, choices))
    return tuple(_rewrite(item, choices) for item in value) if type(value) is tuple else value


def _rewrite_equation(equation: Any, choices: dict[str, Choice]) -> Any:
    choose = choices.get(equation.primitive.name)
    if equation.primitive.name == "shard_map":  # whose arrays have types that a replacement would lose
        return equation
    if choose is None:
        return equation.replace(params={name: _rewrite(value, choices) for name, value in equation.params.items()})
    operands, result = [var.aval for var in equation.invars], equation.outvars[0].aval
    ordinary = jnp.issubdtype(result.dtype, jnp.floating) and all(a.dtype == result.dtype for a in operands)
    known_shapes = all(isinstance(size, int) and size > 0 for a in (*operands, result) for size in a.shape)
    replacement = choose(equation) if ordinary and known_shapes else None
    if replacement is None:
        return equation
    with jax.disable_jit(False):  # one equation must stand in for one
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _conv_in_any_layout(x: Array, kernel: Array, *, params: dict[str, Any]) -> Array:
    (batch, channels, *space), (out, inputs, *window), output = params["dimension_numbers"]
    x, kernel = x.transpose(batch, *space, channels), kernel.transpose(*window, inputs, out)
    geometry = Geometry(
        x.shape[1:-1], kernel.shape[:-2], params["window_strides"], params["padding"], params["rhs_dilation"]
    )
    precision = params["precision"] and max(params["precision"], key=lambda each: each.value).name.lower()
    return conv(x, kernel, geometry, precision).transpose(np.argsort([output[0], *output[2:], output[1]]))


def _choose_conv(equation: Any) -> Callable[..., Array] | None:
    params = equation.params
    grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
    by_algorithm = not isinstance(params["precision"], tuple | None)
    if grouped or by_algorithm or set(params["lhs_dilation"]) != {1}:
        return None
    return partial(_conv_in_any_layout, params=params)


def _choose_pool(equation: Any) -> Callable[..., Array] | None:
    params, window = equation.params, equation.params["window_dimensions"]
    if max(window) > LARGEST_POOL or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    return partial(max_pool, window=window, strides=params["window_strides"], padding=params["padding"])


def _choose_matrices(equation: Any) -> Callable[..., Array] | None:
    params, result = equation.params, equation.outvars[0].aval
    if max(atom.aval.ndim for atom in equation.invars) <= 2 or params.get("out_sharding") is not None:
        return None

    def matrices(x: Array, contracted: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
        """With the axis that is contracted, which stays before the others or after them."""
        free = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
        is_last = max(contracted, default=0) > max(free, default=0)
        groups = [*[batch] * bool(batch), *([free, contracted] if is_last else [contracted, free])]
        x = x.transpose(*itertools.chain(*groups)).reshape([math.prod(x.shape[axis] for axis in g) for g in groups])
        return x, x.ndim - (1 if is_last else 2)

    def product(*operands: Array) -> Array:
        (a, left), (b, right) = map(matrices, operands, *params["dimension_numbers"])
        axes = ((left,), (right,)), ((0,) * (a.ndim - 2),) * 2
        return equation.primitive.bind(a, b, **params | {"dimension_numbers": axes}).reshape(result.shape)

    return product


def _choose_wave(equation: Any) -> Callable[..., Array] | None:
    x = equation.invars[0].aval
    if x.dtype != jnp.float32 or x.size < FEWEST_SINES or equation.params.get("accuracy") is not None:
        return None
    return sine if equation.primitive.name == "sin" else cosine


def _choose_bfloat16(equation: Any) -> Callable[..., Array] | None:
    params = equation.params
    if params.get("precision") is not None or equation.outvars[0].aval.dtype != jnp.float32:
        return None
    if "preferred_element_type" in params:  # a convolution's derivative needs one type throughout
        wide = equation.primitive.name == "dot_general"
        params = {**params, "preferred_element_type": np.dtype("float32") if wide else None}
    return lambda *operands: equation.primitive.bind(*(a.astype(jnp.bfloat16) for a in operands), **params).astype(
        jnp.float32
    )
