"""Reading and rerunning the program that JAX traces from a function."""

import functools
import hashlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from metajax.core.types import Tree

REMAT = ("checkpoint", "remat2")
CALLS = ("jit", "closed_call", *REMAT)
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call", "shard_map")  # they can be read, but not taken apart

Fact = Any
Run = Callable[[list[Any]], list[Any]]


def hoisted(function: Callable[..., Any], *example: Tree) -> Callable[..., Any]:
    """The same function, with all that does not depend on its arguments computed now, once.

    In an inner loop that is the frozen body of a network, or the patches of its input.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    jaxpr, varying = program.jaxpr, set(program.jaxpr.invars)
    once, each_call = [], []
    for equation in jaxpr.eqns:
        if equation.effects or varying.intersection(variables(equation.invars)):
            varying.update(equation.outvars)
            each_call.append(equation)
        else:
            once.append(equation)
    read = variables([*(var for equation in each_call for var in equation.invars), *jaxpr.outvars])
    shared = list(dict.fromkeys(var for var in read if var not in varying))

    constants = dict(zip(jaxpr.constvars, program.consts, strict=True))
    fixed = _run_part(jaxpr, once, constants, shared, frozenset())

    def remainder(*args: Tree) -> Any:
        inputs = dict(zip([*shared, *jaxpr.invars], [*fixed, *jax.tree.leaves(args)], strict=True))
        outputs = _run_part(jaxpr, each_call, inputs, jaxpr.outvars, jaxpr.effects)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return remainder


def computed_now(function: Callable[..., Any], *arguments: Tree) -> Any:
    """`function(*arguments)` as NumPy arrays, even while something else is being traced."""
    with jax.disable_jit(False):
        return jax.device_get(jax.jit(function).lower(*arguments).compile()(*arguments))


def dependence(function: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """A tree like the function's result, with True at the leaves that depend on the argument."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    found = propagate(program.jaxpr, [True] * len(program.jaxpr.invars), False, lambda _, operands: any(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def reads(function: Callable[[Tree], Tree], argument: Tree) -> bool:
    """Whether anything in the function's result depends on the argument."""
    return any(jax.tree.leaves(dependence(function, argument)))


def digest(function: Callable[..., Any], *example: Tree) -> str:
    """A hash of what a function computes: its operations, their wiring, and the values that it took from Python."""
    found = hashlib.sha256()

    def add_values(values: Any) -> None:
        for value in values:
            if not isinstance(value, jax.core.Tracer):
                is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
                found.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())

    def add_program(jaxpr: Any) -> None:
        numbers: dict[Any, int] = {}

        def add_atoms(atoms: list[Any]) -> None:
            add_values(atom.val for atom in atoms if isinstance(atom, core.Literal))
            named = [(numbers.setdefault(atom, len(numbers)), atom.aval.str_short()) for atom in variables(atoms)]
            found.update(repr(named).encode())

        add_atoms([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            plain = {name: value for name, value in equation.params.items() if name != "name" and _is_plain(value)}
            found.update(repr((equation.primitive.name, sorted(plain.items()))).encode())
            add_atoms([*equation.invars, *equation.outvars])
            for value in equation.params.values():
                add_values(value.consts if isinstance(value, core.ClosedJaxpr) else ())
            for body in core.jaxprs_in_params(equation.params):
                add_program(body)
        add_atoms(jaxpr.outvars)

    program = jax.make_jaxpr(lambda *arguments: function(*arguments))(*example)  # afresh, and not from a cache
    add_values(program.consts)
    add_program(program.jaxpr)
    return found.hexdigest()[:16]


def propagate(
    jaxpr: Any, facts: list[Fact], nothing: Fact, rule: Callable[[Any, list[Fact]], Fact], opaque: str = ""
) -> list[Fact]:
    """What is known of a program's results, from `facts` about its inputs. Facts combine with `|`.

    `rule(equation, facts of its operands)` gives the fact of an equation's results. Calls, scans and branches are
    followed inside, except for a function named `opaque`.
    """
    known = dict(zip(jaxpr.invars, facts, strict=True))

    def read(atoms: list[Any]) -> list[Fact]:
        return [nothing if isinstance(atom, core.Literal) else known.get(atom, nothing) for atom in atoms]

    for equation in jaxpr.eqns:
        operands, bodies = read(equation.invars), list(core.jaxprs_in_params(equation.params))
        inside = functools.partial(propagate, nothing=nothing, rule=rule, opaque=opaque)
        name = equation.primitive.name
        if name == "scan":
            fixed, carried = _scan_parts(equation)
            previous = None
            while operands != previous:
                previous, results = list(operands), inside(bodies[0], operands)
                for i in range(carried):
                    results[i] = operands[fixed + i] = operands[fixed + i] | results[i]
        elif name == "cond":
            branches = zip(*(inside(body, operands[1:]) for body in bodies), strict=True)
            results = [functools.reduce(operator.or_, alternatives, operands[0]) for alternatives in branches]
        elif name in CALLS + CUSTOM_CALLS and equation.params.get("name") != opaque:
            results = inside(bodies[0], operands)
        else:
            results = [rule(equation, operands)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a program, at any depth, in order."""
    for equation in jaxpr.eqns:
        yield equation
        yield from equations_inside(equation)


def equations_inside(equation: Any) -> Iterator[Any]:
    for body in core.jaxprs_in_params(equation.params):
        yield from equations(body)


def primitives(function: Callable[..., Any], *example: Tree) -> list[str]:
    """The name of every operation in the function, at any depth."""
    return [equation.primitive.name for equation in equations(jax.make_jaxpr(function)(*example).jaxpr)]


def interpret(program: Any, arguments: list[Any], rule: Callable[[Any, list[Any], Run], list[Any]]) -> list[Any]:
    """Run a program, with `rule(equation, operands, run)` for each equation. `run(operands)` is the usual way."""
    jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, core.ClosedJaxpr) else (program, [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: list[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    def run(equation: Any, operands: list[Any]) -> list[Any]:
        pairs = zip(equation.invars, operands, strict=True)
        inputs = {atom: value for atom, value in pairs if not isinstance(atom, core.Literal)}
        return _run_part(jaxpr, [equation], inputs, equation.outvars, equation.effects)

    for equation in jaxpr.eqns:
        results = rule(equation, read(equation.invars), functools.partial(run, equation))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def can_enter(equation: Any) -> bool:
    return equation.primitive.name in (*CALLS, "scan")


def enter(equation: Any, operands: list[Any], body: Callable[..., Any], extra: Tree = None) -> tuple[list[Any], Tree]:
    """A call or a scan, with `body(program, operands, extra) -> (results, more)` in place of its program.

    A scan slices `extra` for each step, and stacks `more`.
    """
    params, name = equation.params, equation.primitive.name
    call = functools.partial(body, params.get("jaxpr") or params["call_jaxpr"])
    if name in REMAT:
        return jax.checkpoint(call, policy=params["policy"], prevent_cse=bool(params["prevent_cse"]))(operands, extra)
    if name != "scan":
        return call(operands, extra)
    fixed, carried = _scan_parts(equation)

    def step(carry: list[Any], sliced: Tree) -> Tree:
        results, more = call([*operands[:fixed], *carry, *sliced[0]], sliced[1])
        return results[:carried], (results[carried:], more)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    start, sliced = operands[fixed : fixed + carried], (operands[fixed + carried :], extra)
    carry, (stacked, more) = jax.lax.scan(step, start, sliced, **options)
    return [*carry, *stacked], more


def scan_roles(equation: Any) -> list[str]:
    """For each operand of a scan: "fixed", "carried" or "sliced"."""
    fixed, carried = _scan_parts(equation)
    return ["fixed"] * fixed + ["carried"] * carried + ["sliced"] * (len(equation.invars) - fixed - carried)


def variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_plain(value: Any) -> bool:
    """Whether its `repr` is the same in every process."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _scan_parts(equation: Any) -> tuple[int, int]:
    """How many operands are the same in every step, and how many are carried. The rest lose an axis inside."""
    (body,) = core.jaxprs_in_params(equation.params)

    def unsliced(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carried = unsliced(equation.outvars, body.outvars)
    return unsliced(equation.invars, body.invars) - carried, carried


def _run_part(jaxpr: Any, part: list[Any], inputs: dict[Any, Any], outputs: list[Any], effects: Any) -> list[Any]:
    program = core.Jaxpr([], list(inputs), list(outputs), part, effects, jaxpr.debug_info.with_unknown_names())
    return core.jaxpr_as_fun(core.ClosedJaxpr(program, []))(*inputs.values())
