"""A trained rule as an ordinary optax optimizer, in memory and on disk."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metajax.core import storage
from metajax.core.errors import InputError
from metajax.core.rules import Rule
from metajax.core.tracing import reads
from metajax.core.types import Tree
from metajax.methods.optimizers.lstm_rules import gated_lstm, lstm
from metajax.methods.optimizers.mlp_rule import mlp

RULES: dict[str, Callable[..., Rule]] = {"lstm": lstm, "gated_lstm": gated_lstm, "mlp": mlp}


def as_optimizer(rule: Rule, rule_params: Tree) -> optax.GradientTransformationExtraArgs:
    """Its `update` needs `params` if the rule reads the weights, and `value=` if it reads the loss."""

    def update(grads: Tree, state: Tree, params: Tree = None, *, value: Any = None, **_: Any) -> tuple[Tree, Tree]:
        if params is None and not (rule.recipe and rule.recipe[0] == "lstm"):
            raise InputError("This optimizer reads the weights: call update(grads, state, params).")
        weights = optax.tree.zeros_like(grads) if params is None else params

        def step(loss: Any) -> tuple[Tree, Tree]:
            return rule.step(rule_params, state, weights, grads, loss)

        if value is None and reads(step, 0.0):
            raise InputError("This optimizer reads the loss: call update(grads, state, params, value=loss).")
        stepped, new_state = step(jnp.asarray(0.0 if value is None else value))
        return optax.tree.sub(stepped, weights), new_state

    return optax.GradientTransformationExtraArgs(lambda weights: rule.start(rule_params, weights), update)  # type: ignore[arg-type]


def save_optimizer(path: str | PathLike[str], rule: Rule, params: Tree) -> None:
    """Write one of the rules of `metajax.optimizers`, with its trained `params`, as a safetensors file."""
    if rule.recipe is None:
        raise InputError(f"Only these rules can be rebuilt from a file: {', '.join(RULES)}.")
    name, options = rule.recipe
    storage.from_arrays(storage.to_arrays(params), _shapes(rule), Path("params"))  # or it would not load
    storage.save(Path(path), params, optimizer=name, options=options)


def load_optimizer(path: str | PathLike[str]) -> optax.GradientTransformationExtraArgs:
    """The optimizer that `save_optimizer` wrote. It fits any model."""
    arrays, details = storage.load(Path(path))
    if details.get("optimizer") not in RULES:
        raise InputError(f"{path} holds no optimizer that this version of metajax knows.")
    rule = RULES[details["optimizer"]](**details["options"])
    return as_optimizer(rule, jax.device_put(storage.from_arrays(arrays, _shapes(rule), Path(path))))


def _shapes(rule: Rule) -> Tree:
    assert rule.init
    return jax.eval_shape(rule.init, jax.random.key(0), None)
