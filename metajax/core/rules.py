"""How the inner loop steps: the choices for `inner=`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import tracing
from metajax.core.errors import InputError
from metajax.core.types import Tree

__all__ = ["Rule", "as_rule", "layer_rates", "learned_rates", "stable_sgd"]

VANISHING_GRADIENT = 1e-6


class Rule(NamedTuple):
    """An update rule that may have meta-parameters of its own, and may read the loss."""

    start: Callable[[Tree, Tree], Tree]  # (params, weights) -> state
    step: Callable[..., tuple[Tree, Tree]]  # (params, state, weights, grads, loss) -> (weights, state)
    init: Callable[[Array, Tree], Tree] | None = None  # (key, weights) -> params; None if it has none
    recipe: tuple[str, dict[str, Any]] | None = None  # the name and arguments from which a file rebuilds it
    exact: bool = True  # False if `step` hides something from the meta-gradient
    takes_objective: bool = False  # whether `step` also gets `objective=`, the loss as a function of the weights


def as_rule(inner: Rule | optax.GradientTransformation) -> Rule:
    """Any optax optimizer as a rule. It gets the loss, and the loss function, if it wants them."""
    if isinstance(inner, Rule):
        return inner
    if not isinstance(inner, optax.GradientTransformation):
        raise InputError(f"inner= takes an optax optimizer such as optax.sgd(0.1), or a Rule, not {inner!r}.")
    optimizer = optax.with_extra_args_support(inner)

    def step(_: Tree, state: Tree, weights: Tree, grads: Tree, loss: Array, objective: Any = None) -> Tree:
        def update(grads: Tree) -> tuple[Tree, Tree]:
            return optimizer_update(optimizer, grads, state, weights, loss, objective)

        program, shapes = jax.make_jaxpr(update, return_shape=True)(grads)
        if {"sqrt", "rsqrt"}.intersection(equation.primitive.name for equation in tracing.equations(program.jaxpr)):
            grads = jax.tree.map(_constant_where_vanishing, grads)
        results = tracing.interpret(program, jax.tree.leaves(grads), _constant_searches)
        updates, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return optax.apply_updates(weights, updates), state

    return Rule(start=lambda _, weights: optimizer.init(weights), step=step, takes_objective=True)


def optimizer_update(
    optimizer: Any,
    grads: Tree,
    state: Tree,
    weights: Tree,
    loss: Array,
    objective: Callable[[Tree], Array] | None,
    **more: Any,
) -> tuple[Tree, Tree]:
    """`optimizer.update`, with what optax's optimizers may ask for beside the gradient, under their names for it."""
    extras: dict[str, Any] = {"value": loss, **more}
    if objective is not None:

        def value_fn(
            weights: Tree, obj_fn: Any = None, grad_fn: Any = None, surrogate_fn: Any = None, curvature_fn: Any = None
        ) -> Array:
            """A line search refuses any extra argument that this function does not name."""
            return objective(weights)

        extras |= {"grad": grads, "value_fn": value_fn, "obj_fn": objective}
        extras["grad_fn"] = lambda weights, _: jax.grad(objective)(weights)
    named = inspect.signature(optimizer.update).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in named.values()):
        extras = {name: extras[name] for name in extras if name in named}
    return optimizer.update(grads, state, weights, **extras)


def learned_rates(initial: float = 0.01) -> Rule:
    """φ ← φ − α ⊙ ∇L, with one meta-learned rate per weight. Rates may turn negative."""

    def step(rates: Tree, state: Tree, weights: Tree, grads: Tree, loss: Array) -> tuple[Tree, Tree]:
        return jax.tree.map(lambda w, rate, g: w - rate * g, weights, rates, grads), state

    return Rule(lambda *_: (), step, init=lambda _, weights: optax.tree.full_like(weights, initial))


def layer_rates(initial: float, steps: int) -> Rule:
    """One meta-learned rate per weight array and step. Steps beyond `steps` use the last."""

    def init(_: Array, weights: Tree) -> Tree:
        return jax.tree.map(lambda w: jnp.full(steps, initial, w.dtype), weights)

    def step(rates: Tree, t: Array, weights: Tree, grads: Tree, loss: Array) -> tuple[Tree, Tree]:
        now = jnp.minimum(t, steps - 1)
        return jax.tree.map(lambda w, rate, g: w - rate[now] * g, weights, rates, grads), t + 1

    return Rule(lambda *_: jnp.zeros((), jnp.int32), step, init)


def stable_sgd(rate: float) -> Rule:
    """SGD whose rate is at most ‖Δφ‖/‖Δ∇L‖, the inverse of the curvature that its last step met.

    An implicit gradient cannot see that the inner loop diverges, so nothing else keeps training from making
    the problem too sharp for a fixed rate. The limit counts as a constant in the meta-gradient.
    """

    def step(_: Tree, last: Tree, weights: Tree, grads: Tree, loss: Array) -> tuple[Tree, Tree]:
        moved, turned = map(optax.tree.norm, lax.stop_gradient(optax.tree.sub((weights, grads), last)))
        safe = jnp.where(moved > 0, jnp.minimum(rate, moved / turned), rate)
        return optax.tree.add_scale(weights, -safe, grads), (weights, grads)

    return Rule(lambda _, weights: (weights, optax.tree.zeros_like(weights)), step, exact=False)


def _constant_where_vanishing(gradient: Array) -> Array:
    """Dividing by √(mean g²) has an infinite derivative at a dead unit or an unused weight.

    The step itself is unchanged; only its dependence on those entries is left out of the meta-gradient.
    """
    return jnp.where(jnp.abs(gradient) < VANISHING_GRADIENT, lax.stop_gradient(gradient), gradient)


def _constant_searches(equation: Any, operands: list[Any], run: tracing.Run) -> list[Any]:
    """A line search is a loop of unknown length, with no reverse derivative. The step size is then a constant."""
    searches = any(each.primitive.name == "while" for each in (equation, *tracing.equations_inside(equation)))
    return run(lax.stop_gradient(operands) if searches else operands)
