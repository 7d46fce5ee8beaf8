"""Any loss over a padded batch, with the value that it has on the real examples alone."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core import batches, tracing
from metajax.core.errors import InputError
from metajax.core.types import Batch, Tree

Loss = Callable[..., Any]
MOST_ROWS = 64  # of a padded batch under a loss that is not a mean, which is compiled once for each count
PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
LINEAR = {"add", "add_any", "sub", "neg", "reduce_sum", "reshape", "squeeze", "convert_element_type", "copy"}


def over_batch(loss: Loss, outputs: Tree, batch: Batch) -> Tree:
    """The mean of `loss(outputs, y)` over the real examples. A loss with a `mask` argument is given the mask."""
    y, mask = batch.y, batch.mask
    if (parameter := _mask_parameter(loss)) and (mask is not None or parameter.default is parameter.empty):
        mask = batches.real_rows(batch) if mask is None else jnp.asarray(mask, bool)
        return jax.tree.map(partial(_mean, mask=mask), loss(outputs, y, mask=mask))
    if mask is None:
        return _whole(loss, outputs, y)

    mask = jnp.asarray(mask, bool)
    if mask.ndim > 1 and _each_begins(jax.eval_shape(loss, outputs, y), mask.shape):
        return jax.tree.map(partial(_mean, mask=mask), loss(outputs, y))
    if _is_plain_mean(loss, (outputs, y), mask.shape):
        return jax.tree.map(partial(_mean, mask=mask), _one_by_one(loss, mask.ndim, outputs, y))
    if mask.ndim == 1 and len(mask) <= MOST_ROWS:
        return _on_real_rows(loss, outputs, y, mask)
    raise InputError(
        f"The batch has a mask of shape {mask.shape}, but the loss is not a plain mean over it, so padding would "
        "change its value. Write it as loss(outputs, y, mask), and leave out what the mask marks False."
    )


def _mask_parameter(loss: Loss) -> inspect.Parameter | None:
    try:
        return inspect.signature(loss).parameters.get("mask")
    except ValueError:  # a built-in function
        return None


def _each_begins(tree: Tree, shape: tuple[int, ...]) -> bool:
    return all(jnp.shape(leaf)[: len(shape)] == shape for leaf in jax.tree.leaves(tree))


def _mean(values: Array, mask: Array) -> Array:
    return batches.masked_mean(values, mask) if _each_begins(values, mask.shape) else jnp.mean(values)


def _whole(loss: Loss, outputs: Tree, y: Tree) -> Tree:
    return jax.tree.map(jnp.mean, loss(outputs, y))


def _one_by_one(loss: Loss, axes: int, outputs: Tree, y: Tree) -> Tree:
    """The loss of each row, token or pixel, as a batch of its own."""

    def alone(*unit: Tree) -> Tree:
        return _whole(loss, *jax.tree.map(lambda a: a[(None,) * axes], unit))

    each: Callable[..., Tree] = alone
    for _ in range(axes):
        each = jax.vmap(each)
    return each(outputs, y)


def _on_real_rows(loss: Loss, outputs: Tree, y: Tree, mask: Array) -> Tree:
    """Shapes are static, so there is a branch for every number of real rows."""

    def on_first(count: int, rows: Tree) -> Tree:
        return _whole(loss, *jax.tree.map(lambda a: a[:count], rows))

    real_first = jax.tree.map(lambda a: jnp.asarray(a)[jnp.argsort(~mask, stable=True)], (outputs, y))
    return lax.switch(mask.sum() - 1, [partial(on_first, count + 1) for count in range(len(mask))], real_first)


def _is_plain_mean(loss: Loss, arguments: Tree, units: tuple[int, ...]) -> bool:
    """Whether the loss is the mean of the losses that its units (rows, tokens or pixels) have alone.

    It is tried on a few made-up units. Their counts are primes, which show in every shape that still has them.
    """
    if not _each_begins(arguments, units):
        return False
    sizes = [size for leaf in jax.tree.leaves(arguments) for size in jnp.shape(leaf)[len(units) :]]
    primes = [prime for prime in PRIMES if all(size % prime for size in sizes)][: len(units)]
    random = np.random.default_rng(0)

    def made_up(leaf: Array) -> np.ndarray:
        shape, dtype = (*primes, *jnp.shape(leaf)[len(units) :]), jnp.result_type(leaf)
        floating = jnp.issubdtype(dtype, jnp.inexact)
        return (random.uniform(0.1, 0.9, shape) if floating else random.integers(0, 2, shape)).astype(dtype)

    def both(outputs: Tree, y: Tree) -> Tree:
        return _whole(loss, outputs, y), jax.tree.map(jnp.mean, _one_by_one(loss, len(units), outputs, y))

    probe = jax.tree.map(made_up, arguments)
    try:
        with jax.disable_jit():
            program = jax.make_jaxpr(partial(_whole, loss))(*probe)
        if not _pools_linearly(program.jaxpr, math.prod(primes)):
            return False
        whole, by_unit = tracing.computed_now(both, *probe)
    except (TypeError, ValueError, IndexError):  # it has the batch's shape built in, or reads a traced value
        return False
    return all(jax.tree.leaves(jax.tree.map(partial(np.allclose, rtol=1e-2), whole, by_unit)))


def _pools_linearly(jaxpr: Any, units: int) -> bool:
    """Whether units meet only in sums, which are then only added and scaled. No label can hide a weighting."""

    def by_unit(variable: Any) -> bool:
        return math.prod(variable.aval.shape) % units == 0

    data = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if not (read := [variable for variable in tracing.variables(equation.invars) if variable in data]):
            continue
        data.update(equation.outvars)
        name, keeps_units = equation.primitive.name, all(map(by_unit, equation.outvars))
        if all(map(by_unit, read)):
            allowed = keeps_units or name in ("reduce_sum", "dot_general")
        else:
            scales = len(read) == 1 and (name == "mul" or (name == "div" and equation.invars[0] is read[0]))
            allowed = not keeps_units and (name in LINEAR or scales)
        if not allowed:
            return False
    return True
