"""What each weight does in a model, read from the flow of data through its traced program."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from metajax.core import tracing
from metajax.core.types import Tree

FACTORED = "factored_product"  # names a function whose several products are one layer
KERNEL = "convolution_kernel"  # names a [*window, in, out] array that may be applied as a matrix of patches
CONVOLUTIONS = ("conv_general_dilated", "metajax_conv")
PRODUCTS = ("dot_general", *CONVOLUTIONS, "gather")
Axes = tuple[frozenset[int], ...]  # for each axis of an array, the axes of a weight that it came from


class Layout(NamedTuple):
    """The axes of a weight that maps inputs to outputs. Any others stack separate maps, such as scanned layers."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    window: tuple[int, ...] = ()  # those of the inputs along which a kernel slides


class Structure(NamedTuple):
    """Weights are numbered as the leaves of their tree."""

    head: frozenset[int]  # empty if no layer of its own makes the outputs
    layouts: list[Layout | None]  # None for a bias, a scale or the like


class _Flow(NamedTuple):
    """What an array was computed from."""

    data: bool = False  # whether it depends on the input
    weights: frozenset[int] = frozenset()
    maps: frozenset[int] = frozenset()  # the weights that a product has applied to the data
    hidden: frozenset[int] = frozenset()  # the weights whose result has gone into such a product
    axes: frozenset[tuple[int, Axes]] = frozenset()  # of an array that is only weights

    def __or__(self, other: "_Flow") -> "_Flow":
        return _Flow(*map(operator.or_, self, other))


def structure(forward: Callable[[Tree, Tree], Tree], weights: Tree, x: Tree) -> Structure:
    """The head is every weight whose result reaches the outputs without passing through another layer's matrix."""
    jaxpr, leaves = jax.make_jaxpr(forward)(weights, x).jaxpr, jax.tree.leaves(weights)
    layouts: dict[int, Layout] = {}

    def rule(equation: Any, operands: list[_Flow]) -> _Flow:
        flow = _Flow()
        for operand in operands:
            flow |= operand._replace(axes=frozenset())
        if equation.primitive.name == "name" and equation.params["name"] == KERNEL:
            for leaf, axes in _aligned(equation.invars[0], operands[0]):
                if layout := _layout(equation, 1, axes):
                    layouts.setdefault(leaf, layout)
        if not flow.data:
            return flow._replace(axes=frozenset(_moved_axes(equation, operands)))
        applied = [at for at, operand in enumerate(operands) if operand.weights and not operand.data]
        if not (applied and _is_product(equation, operands)):
            return flow
        for at in applied:
            for leaf, axes in _aligned(equation.invars[at], operands[at]):
                if layout := _layout(equation, at, axes):
                    layouts.setdefault(leaf, layout)
        maps = flow.maps.union(*(operands[at].weights for at in applied))
        hidden = flow.hidden.union(*(operand.weights for operand in operands if operand.data))
        return flow._replace(maps=maps, hidden=hidden)

    def alone(leaf: int) -> _Flow:
        axes = tuple(frozenset([axis]) for axis in range(len(jaxpr.invars[leaf].aval.shape)))
        return _Flow(weights=frozenset([leaf]), axes=frozenset([(leaf, axes)]))

    inputs = [*map(alone, range(len(leaves))), *[_Flow(data=True)] * len(jax.tree.leaves(x))]
    outputs = _Flow()
    for flow in tracing.propagate(jaxpr, inputs, _Flow(), rule, opaque=FACTORED):
        outputs |= flow
    head = outputs.weights - outputs.hidden
    return Structure(head if head & outputs.maps else frozenset(), [layouts.get(i) for i in range(len(leaves))])


def _is_product(equation: Any, operands: list[_Flow]) -> bool:
    """A product, a loop that may hold one, or a comparison with each of several rows, such as prototypes."""
    if equation.primitive.name in (*PRODUCTS, "jit", "while"):
        return True
    sizes = [atom.aval.size for atom, operand in zip(equation.invars, operands, strict=True) if operand.data]
    return equation.primitive.name in ("add", "sub", "mul") and equation.outvars[0].aval.size > max(sizes)


def _aligned(atom: Any, flow: _Flow) -> list[tuple[int, Axes]]:
    """Inside a scan, an array has lost its leading axes."""
    rank = len(atom.aval.shape)
    return [(leaf, axes[len(axes) - rank :]) for leaf, axes in sorted(flow.axes) if len(axes) >= rank > 0]


def _moved_axes(equation: Any, operands: list[_Flow]) -> list[tuple[int, Axes]]:
    name, params = equation.primitive.name, equation.params
    if name in PRODUCTS or not equation.outvars:
        return []
    shape, found = equation.outvars[0].aval.shape, []
    for atom, operand in zip(equation.invars, operands, strict=True):
        for leaf, axes in _aligned(atom, operand):
            if name == "transpose":
                axes = tuple(axes[axis] for axis in params["permutation"])
            elif name == "broadcast_in_dim":
                placed = dict(zip(params["broadcast_dimensions"], axes, strict=True))
                axes = tuple(placed.get(axis, frozenset()) for axis in range(len(shape)))
            elif name == "unstack":
                axes = axes[: params["axis"]] + axes[params["axis"] + 1 :]
            elif name in ("reshape", "squeeze"):
                axes = _reshaped(axes, atom.aval.shape, shape)
            if len(axes) == len(shape):
                found.append((leaf, axes))
    return found


def _reshaped(axes: Axes, old: tuple[int, ...], new: tuple[int, ...]) -> Axes:
    """Each new axis comes from the old ones whose strides it overlaps."""

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    pairs = list(zip(axes, spans(old), strict=True))
    return tuple(
        frozenset().union(*(origin for origin, (start, end) in pairs if max(start, low) < min(end, high)))
        for low, high in spans(new)
    )


def _layout(equation: Any, at: int, axes: Axes) -> Layout | None:
    """Of the weight that is operand number `at` of a product."""
    name, numbers, rank = equation.primitive.name, equation.params.get("dimension_numbers"), len(axes)
    window, stacked = [], []
    if name == "dot_general":
        inputs, stacked = numbers[0][at], numbers[1][at]
    elif name == "conv_general_dilated" and at == 1:
        inputs, window = numbers.rhs_spec[1:], numbers.rhs_spec[2:]
    elif name in ("metajax_conv", "name") and at == 1:
        inputs, window = range(rank - 1), list(range(rank - 2))
    elif name == "gather" and at == 0:
        inputs = numbers.start_index_map
    else:
        return None

    def origins(chosen: Any) -> set[int]:
        return set().union(*(axes[axis] for axis in chosen))

    outputs = origins(set(range(rank)) - {*inputs, *stacked}) - origins(inputs)
    if not (outputs and origins(inputs)):
        return None
    return Layout(*(tuple(sorted(chosen)) for chosen in (origins(inputs), outputs, origins(window))))
