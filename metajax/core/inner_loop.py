"""The one inner loop. It knows nothing of models or labels: only an objective, a rule and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import batches, second_order
from metajax.core.errors import InputError, require_at_least
from metajax.core.gradients import Gradient, only_derivative, unrolled
from metajax.core.rules import Rule, as_rule
from metajax.core.structure import CONVOLUTIONS
from metajax.core.tracing import equations, hoisted
from metajax.core.types import Metrics, Tree

Objective = Callable[[Tree, Tree, Array], Array]  # (weights, batch, key) -> scalar

MOST_STORED_NUMBERS = 2**22  # that the objective computes. Beyond it, computing them again beats storing them
MOST_UNROLLED_STEPS, MOST_UNROLLED_EQUATIONS = 5, 400


class Adaptation(NamedTuple):
    weights: Tree
    rule_state: Tree
    losses: Array  # [steps]: the objective before each step
    watched: Tree = None  # [steps, ...]: what `watch` returned after each step


@dataclass(frozen=True)
class InnerLoop:
    """`steps` updates of `inner` on `objective(weights, batch, key)`, with a fresh key for each.

    Attributes:
        batch_size: step on mini-batches of this many rows of `batch`. Without it, `batch` may be anything.
        gradient: which derivatives pass through `run`. Reptile's needs `outer_loss`.
    """

    objective: Objective
    inner: Rule | optax.GradientTransformation
    steps: int
    batch_size: int | None = None
    gradient: Gradient = unrolled()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        require_at_least(0, steps=self.steps)
        require_at_least(1, batch_size=self.batch_size)

    def run(
        self,
        weights: Tree,
        batch: Tree,
        key: Array,
        *,
        rule_params: Tree = None,
        rule_state: Tree = None,
        watch: Callable[[Tree, Array], Tree] | None = None,
    ) -> Adaptation:
        """Adapt `weights`, from `rule_state` if one is given. `watch(weights, step)` follows each step."""
        adaptation = self.descend(weights, batch, key, rule_params=rule_params, rule_state=rule_state, watch=watch)
        if self.gradient.estimator is None:
            return adaptation
        if self.gradient.solution is None:
            # The losses depend on all that the objective reads, so no derivative gets past this.
            return adaptation._replace(weights=_without_derivative((adaptation.weights, adaptation.losses))[0])
        end = lax.stop_gradient(adaptation.weights)
        return adaptation._replace(weights=self.gradient.solution(self._last_objective(batch, key), weights, end))

    def descend(
        self,
        weights: Tree,
        batch: Tree,
        key: Array,
        rule_params: Tree = None,
        rule_state: Tree = None,
        watch: Any = None,
    ) -> Adaptation:
        """The steps of `run`, without the derivative that an implicit gradient puts in their place."""
        rule, start = as_rule(self.inner), jax.tree.map(strongly_typed, weights)
        objective = hoisted(partial(self._objective_at, batch, key), start, jnp.zeros((), jnp.int32))
        proximal = self.gradient.proximal
        program = jax.make_jaxpr(objective)(start, jnp.zeros((), jnp.int32))
        forwards, unroll = _strategy(program, self.steps)

        def pull(weights: Tree) -> Array | float:
            return proximal / 2 * optax.tree.norm(optax.tree.sub(weights, start), squared=True) if proximal else 0.0

        def step(exact: bool, carry: Tree, t: Array) -> tuple[Tree, Tree]:
            weights, state = carry
            if exact and forwards:
                loss, grads = second_order.value_and_grad(program, weights, t)
            else:
                loss, grads = jax.value_and_grad(objective)(weights if exact else lax.stop_gradient(weights), t)
            # The loss keeps its derivative even in a first-order step, where `grads` already holds it.
            recorded = loss if exact else loss + only_derivative(grads, weights)
            if proximal:
                loss += pull(weights)
                grads = optax.tree.add_scale(grads, proximal, optax.tree.sub(weights, start))
            seen = (grads, loss) if exact else lax.stop_gradient((grads, loss))
            extras = {"objective": lambda w: objective(w, t) + pull(w)} if rule.takes_objective else {}
            weights, state = rule.step(rule_params, state, weights, *seen, **extras)
            return (weights, state), (recorded, watch and watch(weights, t))

        exact_steps = self.steps if self.gradient.exact_steps is None else self.gradient.exact_steps
        counter, first_exact = jnp.arange(self.steps, dtype=jnp.int32), max(0, self.steps - exact_steps)
        phases = [(False, counter[:first_exact]), (True, counter[first_exact:])]
        carry, records = (start, rule.start(rule_params, start) if rule_state is None else rule_state), []
        for exact, steps in [phase for phase in phases if len(phase[1])] or phases[:1]:
            body: Callable[..., Tree] = partial(step, exact)
            body = jax.checkpoint(body, prevent_cse=False) if self.gradient.checkpoint else body
            carry, record = lax.scan(body, carry, steps, unroll=unroll and not self.gradient.checkpoint)
            records.append(record)
        return Adaptation(*carry, *jax.tree.map(lambda *parts: jnp.concatenate(parts), *records))

    def outer_loss(
        self, outer: Callable[[Tree], tuple[Array, Metrics]], weights: Tree, batch: Tree, key: Array, **rule: Tree
    ) -> tuple[Array, Metrics, Adaptation]:
        """`outer(adapted weights)`, whose derivative is the meta-gradient that `gradient` names."""
        adaptation = self.descend(weights, batch, key, **rule)
        if self.gradient.estimator is None:
            return *outer(adaptation.weights), adaptation
        adaptation = lax.stop_gradient(adaptation)
        support_loss = self._last_objective(batch, key)
        return *self.gradient.estimator(outer, support_loss, weights, adaptation.weights), adaptation

    def _last_objective(self, batch: Tree, key: Array) -> Callable[[Tree], Array]:
        return lambda weights: self.objective(weights, batch, jax.random.fold_in(key, self.steps))

    def _objective_at(self, batch: Tree, key: Array, weights: Tree, step: Array) -> Array:
        order_key, step_key = jax.random.split(key)
        if self.batch_size is not None and self.batch_size < batches.leading_size(
            batch, "With batch_size=, every array of the batch needs one row per example."
        ):
            batch = batches.minibatch(batch, step, self.batch_size, order_key)
        return self.objective(weights, batch, jax.random.fold_in(step_key, step))


def _strategy(program: Any, steps: int) -> tuple[bool, bool]:
    """Whether to take second derivatives forwards, and whether to unroll the loop. Neither changes a value."""
    inside = list(equations(program.jaxpr))
    short = steps <= MOST_UNROLLED_STEPS
    if jax.default_backend() != "cpu":  # where stacking each step's activations costs more than compiling each step
        return False, short
    if any(equation.primitive.name in CONVOLUTIONS for equation in inside):  # too dear to compute or compile again
        return False, False
    numbers = sum(math.prod(getattr(var.aval, "shape", ())) for equation in inside for var in equation.outvars)
    if numbers > MOST_STORED_NUMBERS and second_order.commutes(program):
        return True, False
    return False, short and steps * len(inside) <= MOST_UNROLLED_EQUATIONS


@jax.custom_jvp
def _without_derivative(weights: Tree) -> Tree:
    return weights


@_without_derivative.defjvp
def _refuse_derivative(primals: Tree, tangents: Tree) -> Tree:
    raise InputError(
        "This gradient, like Reptile's, is no derivative of the adapted weights. Use InnerLoop.outer_loss."
    )


def strongly_typed(weight: Array) -> Array:
    """A Python number would change its type in the first step."""
    return jnp.asarray(weight, jnp.result_type(weight))
