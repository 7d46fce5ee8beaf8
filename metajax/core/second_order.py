"""A gradient whose own reverse derivative is taken forwards (MixFlow-MG, Kemaev et al. 2025).

A meta-gradient needs vᵀ ∂(∇L)/∂θ. Second derivatives commute, so that is the forward derivative of ∇L along v. It needs
only the point itself and none of its activations, which are computed again. Forward derivatives stay as they are.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from metajax.core.tracing import equations
from metajax.core.types import Tree

# Their rules are true derivatives. A user's may not be, as in a straight-through estimator, and then need not commute.
TRUSTED = tuple(str(Path(file).parent) for file in (jax.__file__, optax.__file__, Path(__file__).parent))
Arrays = Sequence[Any]


def commutes(program: Any) -> bool:
    """Whether its second derivatives are the same in either order, and computing it again does no harm."""
    for equation in equations(program.jaxpr):
        if equation.primitive.name == "custom_jvp_call":
            (body,) = core.jaxprs_in_params(equation.params)
            if not (body.debug_info.func_filename or "").startswith(TRUSTED):
                return False
        elif equation.primitive.name.startswith(("custom_vjp", "custom_lin", "pallas", "ffi", "shard_map")):
            return False
        if any(jnp.issubdtype(var.aval.dtype, jnp.complexfloating) for var in equation.outvars):
            return False
    return not program.effects


def value_and_grad(program: Any, weights: Tree, *others: Array) -> tuple[Array, Tree]:
    """Of a traced `objective(weights, *others)`. What it closes over gets its derivative too."""
    leaves, structure = jax.tree.flatten(weights)
    count, given = len(leaves), len(leaves) + len(others)

    def objective(values: Arrays) -> Array:
        return core.jaxpr_as_fun(core.ClosedJaxpr(program.jaxpr, values[given:]))(*values[:given])[0]

    @jax.custom_jvp
    def outputs(*values: Array) -> list[Array]:
        value, grads = jax.value_and_grad(lambda weights: objective([*weights, *values[count:]]))(list(values[:count]))
        return [value, *grads]

    @partial(outputs.defjvp, symbolic_zeros=True)
    def derivative(values: Arrays, tangents: Arrays) -> tuple[list[Array], list[Array]]:
        moving = [i for i, tangent in enumerate(tangents) if i < count or not isinstance(tangent, SymbolicZero)]

        def at(values: Arrays, moved: Arrays) -> list[Array]:
            replaced = dict(zip(moving, moved, strict=False))
            return [replaced.get(i, value) for i, value in enumerate(values)]

        def forward(values: Arrays, tangents: Arrays) -> list[Array]:
            return jax.jvp(lambda *moved: outputs.fun(*at(values, moved)), [values[i] for i in moving], tangents[1:])[1]

        def backward(values: Arrays, cotangents: Arrays) -> list[Any]:
            def gradient(*weights: Array) -> list[Array]:
                moved = [*weights, *(values[i] for i in moving[count:])]
                return jax.grad(lambda moved: objective(at(values, moved)))(moved)

            of_value, *along = cotangents
            along = [jnp.zeros_like(w) if v is None else v for w, v in zip(values, along, strict=False)]
            first, second = jax.jvp(gradient, list(values[:count]), along)
            return [None, *(second if of_value is None else optax.tree.add_scale(second, of_value, first))]

        results = outputs(*values)
        linear = [jnp.zeros_like(values[i]) if isinstance(tangents[i], SymbolicZero) else tangents[i] for i in moving]
        maps = {"forward": forward, "backward": backward, "points": len(values), "results": len(results)}
        return results, linear_p.bind(*values, jnp.zeros((), results[0].dtype), *linear, **maps)

    value, *grads = outputs(*leaves, *others, *program.consts)
    return value, jax.tree.unflatten(structure, grads)


# A linear map with a transpose of its own. Its operands are `points`, and then the tangents, the first of which have
# the types of its `results`.
linear_p = core.Primitive("metajax_linear")
linear_p.multiple_results = True


def _apply(*operands: Array, forward: Callable[..., Any], points: int, **_: Any) -> list[Array]:
    return forward(operands[:points], list(operands[points:]))


def _transpose(cotangents: Arrays, *operands: Any, backward: Callable[..., Any], points: int, **_: Any) -> list[Any]:
    found = backward(operands[:points], [None if isinstance(each, ad.Zero) else each for each in cotangents])
    wanted = map(ad.is_undefined_primal, operands[points:])
    return [None] * points + [each if needed else None for each, needed in zip(found, wanted, strict=True)]


def _jvp(operands: Arrays, tangents: Arrays, **params: Any) -> Any:
    return jax.jvp(partial(_apply, **params), list(operands), [ad.instantiate_zeros(each) for each in tangents])


def _batch(operands: Arrays, axes: Arrays, *, forward: Any, backward: Any, points: int, results: int) -> Any:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    tangents = [batching.bdim_at_front(*pair, size) for pair in zip(operands[points:], axes[points:], strict=True)]
    forward, backward = (jax.vmap(each, (tuple(axes[:points]), 0), axis_size=size) for each in (forward, backward))
    found = linear_p.bind(
        *operands[:points], *tangents, forward=forward, backward=backward, points=points, results=results
    )
    return found, [0] * results


linear_p.def_impl(_apply)
linear_p.def_abstract_eval(lambda *avals, points, results, **_: avals[points : points + results])
mlir.register_lowering(linear_p, mlir.lower_fun(_apply))
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch
