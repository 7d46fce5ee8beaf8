"""Applying W + A·B as x·W + (x·A)·B, in any model. Tasks then share W, and each holds only its factors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core import tracing
from metajax.core.adapters import LowRank, dense, is_low_rank
from metajax.core.structure import FACTORED
from metajax.core.types import Forward, Tree
from metajax.models.ops.conv import conv_p
from metajax.models.ops.rewrite import as_matrices


def factored(apply: Forward) -> Callable[..., tuple[Tree, Tree]]:
    """`apply`, for weights of which some may be `LowRank`. One that is not simply multiplied is formed whole."""

    def apply_factors(weights: Tree, x: Tree, **modes: Any) -> tuple[Tree, Tree]:
        return as_matrices(lambda: multiplied(weights, x, modes))()

    def multiplied(weights: Tree, x: Tree, modes: dict[str, Any]) -> tuple[Tree, Tree]:
        leaves, tree = jax.tree.flatten(weights, is_leaf=is_low_rank)
        if not any(map(is_low_rank, leaves)):
            return apply(weights, x, **modes)
        trace = jax.make_jaxpr(lambda leaves: apply(jax.tree.unflatten(tree, leaves), x, **modes), return_shape=True)
        program, shapes = trace([leaf.base if is_low_rank(leaf) else leaf for leaf in leaves])
        return jax.tree.unflatten(jax.tree.structure(shapes), dense(tracing.interpret(program, leaves, _rule)))

    return apply_factors


def _rule(equation: Any, operands: list[Any], run: tracing.Run) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    places = [at for at, operand in enumerate(operands) if is_low_rank(operand)]
    if not places:
        return run(operands)
    if name == "scan":
        roles = tracing.scan_roles(equation)
        operands = [w if _can_scan(w, role) else dense(w) for w, role in zip(operands, roles, strict=True)]
        return tracing.enter(
            equation, operands, lambda body, values, _: (dense(tracing.interpret(body, values, _rule)), None)
        )[0]
    if tracing.can_enter(equation):
        return tracing.enter(
            equation, operands, lambda body, values, _: (tracing.interpret(body, values, _rule), None)
        )[0]
    weight = operands[at := places[0]]
    if name == "transpose":
        order = params["permutation"]
        return [LowRank(*run([weight.base]), *(f.transpose(*order, len(order)) for f in (weight.a, weight.b)))]
    if name == "convert_element_type":
        return [jax.tree.map(lambda part: part.astype(params["new_dtype"]), weight)]
    change = CHANGES[name](equation, at, weight) if name in CHANGES and len(places) == 1 else None
    if change is None:
        return run(dense(operands))

    def product(other: Array, weight: LowRank) -> Array:
        (base,) = run([other, weight.base] if at else [weight.base, other])
        return base + change(other, weight.a, weight.b).astype(base.dtype)

    product.__name__ = FACTORED
    return [jax.jit(product)(operands[1 - at], weight)]


def _can_scan(weight: Any, role: str) -> bool:
    stacked = is_low_rank(weight) and len(weight.a) == len(weight.b) == len(weight.base)
    return role == "fixed" or (role == "sliced" and stacked)


def _dot(equation: Any, at: int, weight: LowRank) -> Callable[..., Array] | None:
    contracted, batch = equation.params["dimension_numbers"]
    ranks = [len(atom.aval.shape) for atom in equation.invars]
    axes = [list(range(ranks[0])), list(range(ranks[0], sum(ranks)))]  # einsum's names for each operand's
    for left, right in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        axes[1][right] = axes[0][left]
    free = [name for side in (0, 1) for name in axes[side] if name not in axes[1 - side]]
    result, rank = [*(axes[0][axis] for axis in batch[0]), *free], sum(ranks)
    einsum = partial(jnp.einsum, precision=equation.params["precision"])

    def change(x: Array, first: Array, second: Array) -> Array:
        narrow = einsum(x, axes[1 - at], first, [*axes[at], rank], [*result, rank])
        return einsum(narrow, [*result, rank], second, [*axes[at], rank], result)

    if all(weight.b.shape[axis] == 1 for axis in contracted[at]):
        return change
    if all(weight.a.shape[axis] == 1 for axis in contracted[at]):  # a tied weight, used the other way round
        return lambda x, a, b: change(x, b, a)
    return None


def _conv(equation: Any, at: int, weight: LowRank) -> Callable[..., Array] | None:
    if at != 1 or equation.params["unknown"] != "output" or not _is_outputs_last(weight):
        return None
    return lambda x, a, b: conv_p.bind(x, a[..., 0, :], **equation.params) @ b.reshape(b.shape[-2:]).T


def _lookup(equation: Any, at: int, weight: LowRank) -> Callable[..., Array] | None:
    """Whole rows of an embedding."""
    params, shape = equation.params, weight.base.shape
    last = len(equation.outvars[0].aval.shape) - 1
    rows = (
        len(shape) == 2
        and params["slice_sizes"] == (1, shape[1])
        and params["dimension_numbers"].offset_dims == (last,)
    )
    if not (rows and _is_outputs_last(weight)):
        return None
    narrow = params | {"slice_sizes": (1, weight.a.shape[-1])}
    return lambda ids, a, b: equation.primitive.bind(a[:, 0], ids, **narrow) @ b[0].T


def _is_outputs_last(weight: LowRank) -> bool:
    return weight.a.shape[-2] == 1 and set(weight.b.shape[:-2]) == {1}


CHANGES = {"dot_general": _dot, conv_p.name: _conv, "gather": _lookup}
