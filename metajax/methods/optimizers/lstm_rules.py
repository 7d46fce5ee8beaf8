"""LSTM update rules. One small network serves every coordinate, each of which has a state of its own."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from metajax.core import adapters
from metajax.core.errors import InputError, require_at_least
from metajax.core.rules import Rule
from metajax.core.types import Tree
from metajax.models.lstm_cell import cell, init_cell


def log_and_sign(x: Array, p: float) -> Array:
    """`[2, ...]`: (log|x| / p, sign x) where |x| ≥ e⁻ᵖ, and (−1, eᵖx) elsewhere."""
    return jnp.stack([jnp.log(jnp.maximum(jnp.abs(x), math.exp(-p))) / p, jnp.clip(math.exp(p) * x, -1, 1)])


def lstm(
    hidden: int = 20,
    layers: int = 2,
    p: float | None = 10.0,
    scale: float = 0.1,
    groups: Sequence[str] = (),
    symmetric: bool = False,
) -> Rule:
    """θ ← θ + scale·m(∇f), as in "Learning to learn by gradient descent by gradient descent" (2016).

    Args:
        p: of the log-and-sign transform; None feeds in the gradient as it is.
        groups: path patterns. Weights go to an LSTM for the first that they match, or to one for the rest.
        symmetric: step by m(∇f) − m(−∇f), for twice the work. Weights with no gradient then stay put, and
            training need not first learn to cancel a drift of all weights, which makes it far more stable.
    """
    require_at_least(1, hidden=hidden, layers=layers)

    def init(key: Array) -> Tree:
        widths = [1 if p is None else 2] + [hidden] * (layers - 1)
        keys = jax.random.split(key, layers)
        cells = [init_cell(key, width + hidden, hidden) for key, width in zip(keys, widths, strict=True)]
        return {"cells": cells, "output": jnp.zeros(hidden)}  # so that an untrained rule does no harm

    def step(params: Tree, state: Tree, weights: Array, grads: Array, loss: Array) -> tuple[Array, Tree]:
        grads = jnp.concatenate([grads, -grads]) if symmetric else grads
        x, new_state = grads[None] if p is None else log_and_sign(grads, p), []
        for layer, (memory, output) in zip(params["cells"], state, strict=True):
            memory, x = cell(layer, memory, x, output)
            new_state.append((memory, x))
        update = params["output"] @ x
        return weights + scale * (jnp.subtract(*jnp.split(update, 2)) if symmetric else update), new_state

    def start(count: int) -> Tree:
        return [(jnp.zeros((hidden, 2 * count if symmetric else count)),) * 2] * layers

    options = {"hidden": hidden, "layers": layers, "p": p, "scale": scale, "groups": groups, "symmetric": symmetric}
    return _coordinatewise(init, start, step, groups)._replace(recipe=("lstm", options))


def gated_lstm(hidden: int = 20, rate: float = 0.01, p: float = 10.0) -> Rule:
    """θ ← f ⊙ θ − i ⊙ ∇L, with gates that an LSTM sets (Ravi and Larochelle 2017). It starts as SGD at `rate`."""
    require_at_least(1, hidden=hidden)
    if not 0 < rate < 1:
        raise InputError(f"rate is where a gate starts, so it must lie between 0 and 1; got {rate}.")

    def init(key: Array) -> Tree:
        bias = jnp.array([[5.0], [math.log(rate / (1 - rate))]])
        gates = {"kernel": jnp.zeros((2, hidden + 1)), "own": jnp.zeros((2, 1)), "bias": bias}
        return {"cell": init_cell(key, 4 + hidden, hidden), **gates}

    def step(params: Tree, state: Tree, weights: Array, grads: Array, loss: Array) -> tuple[Array, Tree]:
        memory, output, gates = state
        loss = jnp.broadcast_to(log_and_sign(loss, p)[:, None], (2, len(grads)))
        memory, output = cell(params["cell"], memory, log_and_sign(grads, p), loss, output)
        seen = jnp.vstack([output, weights])
        forget, rates = gates = jax.nn.sigmoid(params["kernel"] @ seen + params["own"] * gates + params["bias"])
        return forget * weights - rates * grads, (memory, output, gates)

    def start(count: int) -> Tree:
        return tuple(jnp.zeros((rows, count)) for rows in (hidden, hidden, 2))

    return _coordinatewise(init, start, step, ())._replace(
        recipe=("gated_lstm", {"hidden": hidden, "rate": rate, "p": p})
    )


def _coordinatewise(
    init: Callable[[Array], Tree], start: Callable[[int], Tree], step: Callable[..., Tree], groups: Sequence[str]
) -> Rule:
    """A rule for any tree, from one for a vector of coordinates."""
    if isinstance(groups, str):
        raise InputError(f"groups is a list of patterns, such as [{groups!r}].")

    def members(weights: Tree) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for leaf, path in enumerate(adapters.paths(weights)):
            group = next((i for i, pattern in enumerate(groups) if adapters.matches(path, pattern)), len(groups))
            found.setdefault(group, []).append(leaf)
        return found

    def start_tree(_: Tree, weights: Tree) -> Tree:
        sizes = [jnp.size(leaf) for leaf in jax.tree.leaves(weights)]
        return {group: start(sum(sizes[i] for i in chosen)) for group, chosen in members(weights).items()}

    def step_tree(params: Tree, state: Tree, weights: Tree, grads: Tree, loss: Array) -> tuple[Tree, Tree]:
        leaves, slopes, new_state = dict(enumerate(jax.tree.leaves(weights))), jax.tree.leaves(grads), {}
        for group, chosen in members(weights).items():
            flat, unravel = ravel_pytree({i: leaves[i] for i in chosen})
            flat_slopes, _ = ravel_pytree([slopes[i] for i in chosen])
            # Recomputing the gates is as fast as storing them, and takes a fraction of the memory.
            recomputed = jax.checkpoint(lambda *arguments: step(*arguments, loss), prevent_cse=False)
            stepped, new_state[group] = recomputed(params[group], state[group], flat, flat_slopes)
            leaves |= unravel(stepped.astype(flat.dtype))
        return jax.tree.unflatten(jax.tree.structure(weights), leaves.values()), new_state

    return Rule(start_tree, step_tree, lambda key, _: [init(k) for k in jax.random.split(key, len(groups) + 1)])
