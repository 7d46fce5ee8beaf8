"""One calling convention for Linen, NNX, Equinox and plain-function models."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Model, Network, Tree
from metajax.models import calls, own_state
from metajax.models.ops.rewrite import tuned
from metajax.models.own_state import State
from metajax.models.statistics import Mode, exchanged

OWN = "own state"  # where the statistics hold that of the user's own layers


class Module(NamedTuple):
    """What a framework's module must do to become a network. Its stock batch norms mark their statistics."""

    init: Callable[[Array, Tree], Tree]  # (key, x) -> weights
    run: Callable[[Tree, Tree, State, Mode], tuple[Tree, State]]  # (weights, x, state, mode) -> (outputs, state)
    first_state: Callable[[Tree], State]  # from x
    has_statistics: bool


def as_network(model: Any) -> Network:
    """Wrap a Linen, NNX or Equinox module or a `Model`, with the tuned CPU kernels swapped in."""
    if isinstance(model, Network):
        return model
    network = _from_functions(model) if isinstance(model, Model) else _from_module(_wrapped(model))
    # An inlined jit traces the model once per shape, and still shows its equations to the caller.
    return network._replace(apply=jax.jit(tuned(network.apply), inline=True))


def _from_functions(model: Model) -> Network:
    def apply(
        weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        args, kwargs = calls.arguments(partial(model.apply, weights), x, key is not None, key=key)
        return model.apply(weights, *args, **kwargs), {}

    return Network(model.init, apply)


def _from_module(module: Module) -> Network:
    def apply(
        weights: Tree, x: Tree, *, statistics: Tree = None, mask: Any = None, key: Array | None = None
    ) -> tuple[Tree, Tree]:
        given = statistics
        mode = Mode(
            key, None if mask is None else jnp.asarray(mask, bool), given is None, given == {} and module.has_statistics
        )
        state = kept = given[OWN] if given and OWN in given else module.first_state(x)
        if state and mode.measuring:
            state, kept = own_state.settled(lambda *args: module.run(*args)[1], weights, x, state, mode)
        norms = None if mode.measuring or mode.stored else {name: given[name] for name in given if name != OWN}
        outputs, used = exchanged(lambda: module.run(weights, x, state, mode)[0], norms)
        return outputs, {**used, OWN: kept} if kept else used

    return Network(module.init, apply, module.has_statistics)


def _wrapped(model: Any) -> Module:
    """A framework that the user has not imported cannot have made the model, and is not imported here."""

    def made_by(framework: str, model: Any) -> bool:
        return framework in sys.modules and isinstance(model, sys.modules[framework].Module)

    if made_by("flax.linen", model):
        from metajax.models.linen import from_linen

        return from_linen(model)
    if made_by("flax.nnx", model):
        from metajax.models.nnx import from_nnx

        return from_nnx(model)
    parts = model if isinstance(model, tuple) and len(model) == 2 else (model,)
    if made_by("equinox", parts[0]):
        from metajax.models.equinox import from_equinox

        return from_equinox(*parts)
    raise InputError(
        f"A model is a Flax Linen or NNX module, an Equinox module, or a metajax.Model(init, apply), not {model!r}."
    )
