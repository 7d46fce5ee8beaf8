"""Swap the convolutions and max-pools of any traced function for the ones that are fast on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from metajax.ops.conv import Geometry, conv
from metajax.ops.pool import max_pool

LARGEST_POOL = 8  # taps along one axis; XLA's own reduction is faster beyond


def on_cpu() -> bool:
    """Accelerators keep their native kernels."""
    return jax.default_backend() == "cpu"


def tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays with the same values, and on a CPU much faster derivatives."""

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if not on_cpu():
            return function(*args, **kwargs)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args, **kwargs)
        outputs = core.jaxpr_as_fun(_rewrite(program))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _rewrite(value: Any) -> Any:
    """Rewrite a program, or the programs in a parameter of `jit`, `scan`, `cond` or `checkpoint`."""
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_rewrite_equation(equation) for equation in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewrite(value.jaxpr))
    return tuple(map(_rewrite, value)) if type(value) is tuple else value


def _rewrite_equation(equation: Any) -> Any:
    choose = _REPLACEMENTS.get(equation.primitive.name)
    if choose is None:
        return equation.replace(params={name: _rewrite(value) for name, value in equation.params.items()})
    operands, result = [var.aval for var in equation.invars], equation.outvars[0].aval
    ordinary = jnp.issubdtype(result.dtype, jnp.floating) and all(a.dtype == result.dtype for a in operands)
    known_shapes = all(isinstance(size, int) and size > 0 for a in (*operands, result) for size in a.shape)
    replacement = choose(equation.params) if ordinary and known_shapes else None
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
    return conv(x, kernel, geometry).transpose(np.argsort([output[0], *output[2:], output[1]]))


def _choose_conv(params: dict[str, Any]) -> Callable[..., Array] | None:
    grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
    if grouped or set(params["lhs_dilation"]) != {1}:
        return None
    return partial(_conv_in_any_layout, params=params)


def _choose_pool(params: dict[str, Any]) -> Callable[..., Array] | None:
    window = params["window_dimensions"]
    if max(window) > LARGEST_POOL or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    return partial(max_pool, window=window, strides=params["window_strides"], padding=params["padding"])


_REPLACEMENTS = {"conv_general_dilated": _choose_conv, "reduce_window_max": _choose_pool}
