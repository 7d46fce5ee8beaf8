"""Which weights adapt, or are meta-learned: the choices for `adapt=` and `learn=`.

A selection is "all", "head", "body", a path pattern such as "block[23]/*" or a list of them, a function of
the path, or a tree of booleans that is a prefix of the weights. Paths join the tree's keys with "/".
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from metajax.core.errors import InputError, require_at_least
from metajax.core.structure import Layout, Structure, structure
from metajax.core.types import Network, Tree

__all__ = ["Adapter", "as_adapter", "fill", "keep", "low_rank", "matches", "paths", "scale_and_shift", "select"]

Selection = Any


class Adapter(NamedTuple):
    """What the inner loop changes in place of the chosen weights: they themselves, or adapters on them.

    Its functions see the weights with None at each leaf that `where` leaves out.
    """

    where: Selection
    merge: Callable[[Tree, Tree], Tree] = lambda chosen, fast: fast  # -> what the model uses for `chosen`
    init: Callable[[Array, Tree], Tree] | None = None  # (key, chosen) -> the adapters' meta-learned start
    # For one that must know which axes are inputs: the `Layout` of each chosen leaf -> the adapter to use.
    for_layouts: Callable[[list[Layout | None]], "Adapter"] | None = None

    @property
    def has_params(self) -> bool:
        return bool(self.init or self.for_layouts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The weight `base + (a * b).sum(-1)`, which a network applies without forming it."""

    base: Array
    a: Array  # the axes of `base`, with length 1 along its outputs, and then the rank
    b: Array  # likewise, with length 1 along its inputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pretrained:
    """Weights that are kept elsewhere. They may get adapters, but are never adapted, meta-learned or stored."""

    weights: Tree


def pretrained(tree: Tree) -> Tree:
    """True at each leaf that is within a `Pretrained`."""
    return jax.tree.map(lambda node: jax.tree.map(lambda _: _is_pretrained(node), node), tree, is_leaf=_is_pretrained)


def with_pretrained(tree: Tree, weights: Tree) -> Tree:
    """The tree as it was stored, with these weights in each `Pretrained` that is not empty."""

    def filled(node: Tree) -> Tree:
        return Pretrained(weights) if _is_pretrained(node) and jax.tree.leaves(node) else node

    return jax.tree.map(filled, tree, is_leaf=_is_pretrained)


def as_adapter(adapt: Adapter | Selection) -> Adapter:
    """A selection as the adapter that changes those weights themselves."""
    return adapt if isinstance(adapt, Adapter) else Adapter(adapt)


def low_rank(rank: int, where: Selection = "all", scale: float = 1.0) -> Adapter:
    """Adapt W + scale·A·B of the given rank for each chosen matrix or kernel W (LoRA, Hu et al. 2021).

    The rank is that of the map from W's inputs to its outputs, however its axes are stored, and `scale` is the
    paper's α / r. B starts at zero, so the model starts unchanged. Biases and the like stay as they are.
    """
    require_at_least(1, rank=rank)

    def start(key: Array, w: Array, layout: Layout | None) -> Tree:
        if layout is None:
            return None
        stacked, inputs, outputs = ([w.shape[axis] for axis in axes] for axes in _axes_by_role(w, layout))
        a = jax.random.normal(key, (*stacked, math.prod(inputs), rank), w.dtype) / math.sqrt(math.prod(inputs))
        return {"a": a, "b": jnp.zeros((*stacked, rank, math.prod(outputs)), w.dtype)}

    def merge(w: Array, factors: Tree, layout: Layout | None) -> Array | LowRank:
        if layout is None:
            return w
        order = [axis for axes in _axes_by_role(w, layout) for axis in axes]

        def spread(factor: Array, absent: tuple[int, ...]) -> Array:
            shape = [1 if axis in absent else w.shape[axis] for axis in order]
            return jnp.moveaxis(factor.reshape(*shape, rank), range(w.ndim), order)

        return LowRank(w, spread(factors["a"], layout.outputs), spread(scale * factors["b"].mT, layout.inputs))

    def for_layouts(layouts: list[Layout | None]) -> Adapter:
        if not any(layouts):
            raise InputError(f"low_rank needs a matrix, but {where!r} selects none that multiplies an input.")
        return _leaf_by_leaf(where, start, merge, layouts)

    return Adapter(where, for_layouts=for_layouts)


def scale_and_shift(where: Selection = "all") -> Adapter:
    """Adapt W ⊙ Φ₁ for each chosen matrix or kernel W, and b + Φ₂ for each other weight b (Sun et al. 2019).

    A kernel has one scale for each pair of channels, and a matrix one for each output. The model starts unchanged.
    """

    def start(key: Array, w: Array, layout: Layout | None) -> Array:
        if layout is None:
            return jnp.zeros_like(w)
        shared = layout.window or layout.inputs
        first = min(set(range(w.ndim)) - set(shared))
        return jnp.ones([1 if axis in shared else w.shape[axis] for axis in range(first, w.ndim)], w.dtype)

    def merge(w: Array, change: Array, layout: Layout | None) -> Array:
        return w + change if layout is None else w * change

    return Adapter(where, for_layouts=partial(_leaf_by_leaf, where, start, merge))


def dense(weights: Tree) -> Tree:
    """The weights, with each `LowRank` multiplied out."""
    return jax.tree.map(lambda w: w.base + (w.a * w.b).sum(-1) if is_low_rank(w) else w, weights, is_leaf=is_low_rank)


def is_low_rank(weight: Any) -> bool:
    return isinstance(weight, LowRank)


def attach(adapter: Adapter, network: Network, weights: Tree, x: Tree) -> tuple[Adapter, Tree]:
    """The adapter as it applies to this network, and the weights that it chooses."""
    read = cache(lambda: structure(lambda weights, x: network.apply(weights, x)[0], weights, x))
    mask = _select(adapter.where, weights, read)
    if not adapter.has_params:
        mask = jax.tree.map(lambda chosen, fixed: chosen and not fixed, mask, pretrained(weights))
    if adapter.for_layouts:
        adapter = adapter.for_layouts(list(itertools.compress(read().layouts, jax.tree.leaves(mask))))
    return adapter, keep(mask, weights)


def select(selection: Selection, weights: Tree, forward: Callable[..., Any], x: Tree = None) -> Tree:
    """A tree of Python booleans like `weights`. `forward(weights, x)` is traced to find the head.

    Without `x`, `forward` takes the weights alone, and every array that it closes over counts as its input.
    """
    if x is not None:
        return _select(selection, weights, lambda: structure(forward, weights, x))

    def read() -> Structure:
        program = jax.make_jaxpr(forward)(weights)

        def with_inputs(weights: Tree, x: Tree) -> Tree:
            return jaxpr_as_fun(ClosedJaxpr(program.jaxpr, x))(*jax.tree.leaves(weights))

        return structure(with_inputs, weights, program.consts)

    return _select(selection, weights, read)


def not_learned(learn: Selection | None, weights: Tree, forward: Callable[[Tree, Tree], Any], x: Tree) -> Tree:
    """True at each weight that `learn=` leaves frozen."""
    if learn is None:
        return jax.tree.map(lambda _: True, weights)
    if isinstance(learn, Adapter):
        raise InputError('learn= selects weights. Pass metajax.models.with_adapters(model, ...) and learn="adapters".')
    if isinstance(learn, str) and learn == "all":  # which a model with no weights may have too
        return pretrained(weights)
    learned = select(learn, weights, forward, x)
    return jax.tree.map(lambda chosen, fixed: fixed or not chosen, learned, pretrained(weights))


def stop_gradient_at(frozen: Tree, params: Tree) -> Tree:
    return jax.tree.map(lambda flag, p: jax.lax.stop_gradient(p) if flag else p, frozen, params)


def matches(path: str, pattern: str) -> bool:
    """Whether the pattern names that weight, or a layer that holds it."""
    return fnmatchcase(f"{path}/", f"{pattern}/*")


def paths(tree: Tree) -> list[str]:
    """The path of each leaf, as patterns see it."""
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]


def keep(mask: Tree, weights: Tree) -> Tree:
    """The weights, with None at each leaf that is not in the mask."""
    return jax.tree.map(lambda flag, w: w if flag else None, mask, weights)


def fill(weights: Tree, chosen: Tree) -> Tree:
    """The inverse of `keep`: `chosen`, with its gaps filled from `weights`."""
    return jax.tree.map(lambda w, new: w if new is None else new, weights, chosen)


def _select(selection: Selection, weights: Tree, read: Callable[[], Structure]) -> Tree:
    names = paths(weights)
    if isinstance(selection, str) and selection in ("all", "head", "body"):
        head = frozenset() if selection == "all" else read().head
        if selection != "all" and not head:
            raise InputError(
                "No layer of its own makes this model's outputs: the last matrix is tied to another layer, or "
                f"stacked with others. Name the weights by their paths in place of {selection!r}: {', '.join(names)}."
            )
        chosen = [(i in head) == (selection == "head") for i in range(len(names))]
    elif isinstance(selection, str | list | tuple) and all(isinstance(part, str) for part in selection):
        patterns = [selection] if isinstance(selection, str) else selection
        found = [[matches(name, pattern) for name in names] for pattern in patterns]
        for pattern, matched in zip(patterns, found, strict=True):
            _require_some(matched, pattern, names)
        chosen = [any(matched[i] for matched in found) for i in range(len(names))]
    elif callable(selection) and jax.tree_util.all_leaves([selection]):  # an Equinox mask is callable too
        chosen = [bool(selection(name)) for name in names]
    else:
        try:
            chosen = [bool(flag) for flag in jax.tree.leaves(jax.tree.broadcast(selection, weights))]
        except ValueError as error:
            raise InputError(f"The mask does not fit the weights, which are {', '.join(names)}.") from error
    _require_some(chosen, selection, names)
    return jax.tree.unflatten(jax.tree.structure(weights), chosen)


def _is_pretrained(node: Tree) -> bool:
    return isinstance(node, Pretrained)


def _axes_by_role(w: Array, layout: Layout) -> tuple[tuple[int, ...], ...]:
    stacked = tuple(axis for axis in range(w.ndim) if axis not in layout.inputs + layout.outputs)
    return stacked, layout.inputs, layout.outputs


def _leaf_by_leaf(
    where: Selection, start: Callable[..., Tree], merge: Callable[..., Any], layouts: list[Layout | None]
) -> Adapter:
    """An adapter from `start(key, w, layout)` and `merge(w, fast, layout)`."""

    def init_all(key: Array, chosen: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(chosen)
        return jax.tree.unflatten(tree, map(start, jax.random.split(key, len(leaves)), leaves, layouts))

    def merge_all(chosen: Tree, fast: Tree) -> Tree:
        remaining = iter(layouts)
        return jax.tree.map(lambda w, own: merge(w, own, next(remaining)), chosen, fast)

    return Adapter(where, merge_all, init_all)


def _require_some(chosen: list[bool], selection: Selection, names: list[str]) -> None:
    if not any(chosen):
        raise InputError(f"{selection!r} selects no weight. The weights are: {', '.join(names)}.")
