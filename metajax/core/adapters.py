"""Which weights adapt, or are meta-learned: the choices for `adapt=` and `learn=`.

A selection is "all", "head", "body", a path pattern such as "block[23]/*" or a list of them, a function of
the path, or a tree of booleans that is a prefix of the weights. Paths join the tree's keys with "/".
"""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError, require_at_least
from metajax.core.tracing import order_of_use
from metajax.core.types import Tree

Selection = Any


class Adapter(NamedTuple):
    """What the inner loop changes in place of the chosen weights: they themselves, or adapters on them.

    Its functions see the weights with None at each leaf that `where` leaves out.
    """

    where: Selection
    merge: Callable[[Tree, Tree], Tree] = lambda chosen, fast: fast  # -> what the model uses for `chosen`
    init: Callable[[Array, Tree], Tree] | None = None  # (key, chosen) -> the adapters' meta-learned start


def as_adapter(adapt: Adapter | Selection) -> Adapter:
    """A selection as the adapter that changes those weights themselves."""
    return adapt if isinstance(adapt, Adapter) else Adapter(adapt)


def low_rank(rank: int, where: Selection = "all") -> Adapter:
    """Adapt W + A·B of the given rank for each chosen matrix or kernel W (LoRA, Hu et al. 2021).

    B starts at zero, so the model starts unchanged. Chosen vectors, such as biases, stay as they are.
    """
    require_at_least(1, rank=rank)

    def init(key: Array, chosen: Tree) -> Tree:
        def factors(key: Array, w: Array) -> Tree:
            if w.ndim < 2:
                return None
            rows = math.prod(w.shape[:-1])
            a = jax.random.normal(key, (rows, rank), w.dtype) / math.sqrt(rows)
            return {"a": a, "b": jnp.zeros((rank, w.shape[-1]), w.dtype)}

        leaves, structure = jax.tree.flatten(chosen)
        if all(leaf.ndim < 2 for leaf in leaves):
            raise InputError(f"low_rank needs a matrix, but {where!r} selects only vectors.")
        return jax.tree.unflatten(structure, map(factors, jax.random.split(key, len(leaves)), leaves))

    def merge(chosen: Tree, fast: Tree) -> Tree:
        return jax.tree.map(lambda w, f: w if f is None else w + (f["a"] @ f["b"]).reshape(w.shape), chosen, fast)

    return Adapter(where, merge, init)


def scale_and_shift(where: Selection = "all") -> Adapter:
    """Adapt W ⊙ Φ₁ for each chosen matrix or kernel W, and b + Φ₂ for each vector b (Sun et al. 2019).

    A kernel has one scale for each pair of channels, and a matrix one for each output. The model starts unchanged.
    """

    def start(w: Array) -> Array:
        return jnp.zeros_like(w) if w.ndim < 2 else jnp.ones(w.shape[-2 if w.ndim > 2 else -1 :], w.dtype)

    return Adapter(
        where,
        merge=lambda chosen, fast: jax.tree.map(lambda w, f: w + f if w.ndim < 2 else w * f, chosen, fast),
        init=lambda key, chosen: jax.tree.map(start, chosen),
    )


def select(selection: Selection, weights: Tree, forward: Callable[[Tree], Any]) -> Tree:
    """A tree of Python booleans like `weights`. `forward(weights)` is traced to find the head."""
    names = paths(weights)
    if isinstance(selection, str) and selection in ("all", "head", "body"):
        head = set() if selection == "all" else _head(weights, forward)
        chosen = [(i in head) == (selection == "head") for i in range(len(names))]
    elif isinstance(selection, str | list | tuple) and all(isinstance(part, str) for part in selection):
        patterns = [selection] if isinstance(selection, str) else selection
        found = [[matches(name, pattern) for name in names] for pattern in patterns]
        for pattern, matched in zip(patterns, found, strict=True):
            _require_some(matched, pattern, names)
        chosen = [any(matched[i] for matched in found) for i in range(len(names))]
    elif callable(selection):
        chosen = [bool(selection(name)) for name in names]
    else:
        try:
            chosen = [bool(flag) for flag in jax.tree.leaves(jax.tree.broadcast(selection, weights))]
        except ValueError as error:
            raise InputError(f"The mask does not fit the weights, which are {', '.join(names)}.") from error
    _require_some(chosen, selection, names)
    return jax.tree.unflatten(jax.tree.structure(weights), chosen)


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


def _head(weights: Tree, forward: Callable[[Tree], Any]) -> set[int]:
    """The last matrix that the forward pass reaches, and every weight that it reaches after it."""
    leaves, order = jax.tree.leaves(weights), order_of_use(forward, weights)
    last_matrix = max((at for at, i in enumerate(order) if jnp.ndim(leaves[i]) >= 2), default=len(order))
    return set(order[last_matrix:])


def _require_some(chosen: list[bool], selection: Selection, names: list[str]) -> None:
    if not any(chosen):
        raise InputError(f"{selection!r} selects no weight. The weights are: {', '.join(names)}.")
