"""Questions about a function that are answered by tracing it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from metajax.core.types import Tree


def hoisted(function: Callable[..., Any], *example: Tree) -> Callable[..., Any]:
    """The same function, with all that does not depend on its arguments computed now, once.

    In an inner loop that is the frozen body of a network, or the patches of its input.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    jaxpr, varying = program.jaxpr, set(program.jaxpr.invars)
    once, each_call = [], []
    for equation in jaxpr.eqns:
        if equation.effects or varying.intersection(_variables(equation.invars)):
            varying.update(equation.outvars)
            each_call.append(equation)
        else:
            once.append(equation)
    read = _variables([*(var for equation in each_call for var in equation.invars), *jaxpr.outvars])
    shared = list(dict.fromkeys(var for var in read if var not in varying))

    def run(equations: list[Any], inputs: list[Any], outputs: list[Any], values: list[Any]) -> list[Any]:
        effects = jaxpr.effects if equations is each_call else frozenset()
        part = core.Jaxpr([], inputs, outputs, equations, effects, jaxpr.debug_info.with_unknown_names())
        return core.jaxpr_as_fun(core.ClosedJaxpr(part, []))(*values)

    fixed = run(once, list(jaxpr.constvars), shared, list(program.consts))

    def remainder(*args: Tree) -> Any:
        values = [*fixed, *jax.tree.leaves(args)]
        outputs = run(each_call, [*shared, *jaxpr.invars], list(jaxpr.outvars), values)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return remainder


def order_of_use(function: Callable[[Tree], Any], argument: Tree) -> list[int]:
    """The indices of the argument's leaves, in the order in which the function first reads them."""
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    index = {var: i for i, var in enumerate(jaxpr.invars)}
    read = _variables([var for equation in jaxpr.eqns for var in equation.invars])
    return list(dict.fromkeys(index[var] for var in read if var in index))


def primitives(function: Callable[..., Any], *example: Tree) -> list[str]:
    """The name of every operation in the function, at any depth."""

    def walk(jaxpr: Any) -> Iterator[str]:
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inside in core.jaxprs_in_params(equation.params):
                yield from walk(inside)

    return list(walk(jax.make_jaxpr(function)(*example).jaxpr))


def _variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
