"""The state of a user's own layers, such as a home-made batch norm or a spectral norm's power iteration.

To measure a batch is to find the state on which they would settle if they trained on it again and again.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core import tracing
from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models.calls import FLAGS
from metajax.models.statistics import Mode

State = dict[str, Array]  # by the path of its layer and its name
Update = Callable[[Tree, Tree, State, Mode], State]  # (weights, x, state, mode) -> state
ITERATIONS = 50  # of state that depends on the weights alone
FOR_EVER = 10**6  # steps, for a counter
HUGE = 2.0**60  # beside which a batch's share of a running mean is lost in rounding


def settled(update: Update, weights: Tree, x: Tree, start: State, mode: Mode) -> tuple[State, State]:
    """The state to train on this batch with, and the state to keep."""
    _require_obedient(update, weights, x, start, mode)
    of_batch = tracing.dependence(lambda x: update(weights, x, start, mode), x)
    of_weights = tracing.dependence(lambda weights: update(weights, x, start, mode), weights)
    if mode.mask is not None and any(of_batch.values()):
        raise InputError(
            f"The batch has padding, which would change {_first(of_batch)}. Only the stock batch norms can be "
            "given the mask. Use one of them, or episodes with no mask."
        )

    def iterate(state: State) -> State:
        new = update(lax.stop_gradient(weights), x, state, mode)
        return {name: new[name] if of_weights[name] and not of_batch[name] else start[name] for name in start}

    if any(of_weights[name] and not of_batch[name] for name in start):
        start = lax.stop_gradient(lax.fori_loop(0, ITERATIONS, lambda _, state: iterate(state), iterate(start)))
    averages = {name for name in start if of_batch[name] and jnp.issubdtype(start[name].dtype, jnp.floating)}

    def from_constant(value: float) -> State:
        return update(weights, x, start | {name: jnp.full_like(start[name], value) for name in averages}, mode)

    kept = update(weights, x, start, mode)
    if averages:
        # A running mean is s ← a·s + b, which settles on b / (1 − a).
        offsets, scaled = from_constant(0), from_constant(HUGE)
        for name in averages:
            momentum = lax.stop_gradient(scaled[name] / HUGE)
            decays = (momentum > 1e-6) & (momentum < 1)
            kept[name] = jnp.where(decays, offsets[name] / jnp.where(decays, 1 - momentum, 1), kept[name])
    for name in start:
        if not (of_batch[name] or of_weights[name]) and jnp.issubdtype(start[name].dtype, jnp.number):
            kept[name] = start[name] + FOR_EVER * (kept[name] - start[name])
    return start, kept


def _require_obedient(update: Update, weights: Tree, x: Tree, start: State, mode: Mode) -> None:
    """A layer that learns from the queries would let them inform each other."""
    reading = mode._replace(measuring=False, key=jax.random.key(0))
    learning = tracing.dependence(lambda x: update(weights, x, start, reading), x)
    if any(learning.values()):
        raise InputError(
            f"{_first(learning)} changes with every batch, and its layer has no flag that stops it. Give that layer "
            f"an argument or attribute called one of {', '.join(FLAGS)}."
        )


def _first(found: dict[str, bool]) -> str:
    return next(name for name, flag in found.items() if flag)
