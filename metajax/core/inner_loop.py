"""The one inner loop. It knows nothing of models or labels: only an objective, a rule and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core import batches, second_order
from metajax.core.errors import InputError, require_at_least
from metajax.core.gradients import Gradient, only_derivative, unrolled
from metajax.core.nested_scan import nested_scan
from metajax.core.rules import Rule, as_rule
from metajax.core.structure import CONVOLUTIONS
from metajax.core.tracing import equations, hoisted
from metajax.core.types import Metrics, Tree

Objective = Callable[[Tree, Tree, Array], Array]  # (weights, batch, key) -> scalar
# What a step's gradient is differentiated with respect to: nothing, all but the weights, or everything.
Order = Literal["constant", "mixed", "exact"]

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
        gradient: which derivatives pass through `run`. Reptile's of the start needs `outer_loss`.
    """

    objective: Objective
    inner: Rule | optax.GradientTransformation
    steps: int
    batch_size: int | None = None
    gradient: Gradient = unrolled()  # noqa: RUF009 (immutable)

    def __post_init__(self) -> None:
        require_at_least(0, steps=self.steps)
        require_at_least(1, batch_size=self.batch_size)
        if not isinstance(self.gradient, Gradient):
            raise InputError(f"gradient= takes, for example, metajax.gradients.unrolled(), not {self.gradient!r}.")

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
        """Adapt `weights`, from `rule_state` if one is given. `watch(weights, step)` follows each step.

        The result has derivatives with respect to the start, the rule, the batch and all that the objective closes
        over. `gradient` says how they are taken.
        """
        descend = partial(
            self.descend, batch=batch, key=key, rule_params=rule_params, rule_state=rule_state, watch=watch
        )
        if self.gradient.solution is None:
            return descend(_without_derivative(weights) if self.gradient.estimator else weights, mixed=True)
        adaptation = descend(weights)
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
        mixed: bool = False,
    ) -> Adaptation:
        """The steps of `run`, without the derivative that an implicit gradient puts in their place.

        With `mixed`, a last step that is first-order keeps its derivative with respect to what the objective reads.
        """
        rule, start = as_rule(self.inner), jax.tree.map(strongly_typed, weights)
        objective = hoisted(partial(self._objective_at, batch, key), start, jnp.zeros((), jnp.int32))
        proximal = self.gradient.proximal
        program = jax.make_jaxpr(objective)(start, jnp.zeros((), jnp.int32))
        if [getattr(aval, "shape", None) for aval in program.out_avals] != [()]:
            found = ", ".join(aval.str_short() for aval in program.out_avals) or "nothing"
            raise InputError(f"The inner objective must return one number, not {found}.")
        forwards, unroll = _strategy(program, self.steps)

        def pull(weights: Tree) -> Array | float:
            return proximal / 2 * optax.tree.norm(optax.tree.sub(weights, start), squared=True) if proximal else 0.0

        def step(order: Order, carry: Tree, t: Array) -> tuple[Tree, Tree]:
            weights, state = carry
            exact = order == "exact"
            if exact and forwards:
                loss, grads = second_order.value_and_grad(program, weights, t)
            else:
                loss, grads = jax.value_and_grad(objective)(weights if exact else lax.stop_gradient(weights), t)
            # The loss keeps its derivative even in a first-order step, where `grads` already holds it.
            recorded = loss if exact else loss + only_derivative(grads, weights)
            if proximal:
                loss += pull(weights)
                moved = optax.tree.sub(weights, start)
                grads = optax.tree.add_scale(grads, proximal, lax.stop_gradient(moved) if order == "mixed" else moved)
            seen = (grads, loss) if exact else lax.stop_gradient((grads, loss))
            if order == "mixed":
                seen = grads, seen[1]
            extras = {"objective": lambda w: objective(w, t) + pull(w)} if rule.takes_objective else {}
            weights, state = rule.step(rule_params, state, weights, *seen, **extras)
            return (weights, state), (recorded, watch and watch(weights, t))

        counter, checkpoint = jnp.arange(self.steps, dtype=jnp.int32), self.gradient.checkpoint
        phases = [(order, first, counter[first:end]) for order, first, end in self._phases(mixed)]
        carry, records = (start, rule.start(rule_params, start) if rule_state is None else rule_state), []
        for order, first, steps in [phase for phase in phases if len(phase[2])] or phases[:1]:
            body: Callable[..., Tree] = partial(step, order)
            if checkpoint == "nested" and order == "exact":
                carry, record = nested_scan(body, carry, first, len(steps))
            else:
                body = jax.checkpoint(body, prevent_cse=False) if checkpoint else body
                carry, record = lax.scan(body, carry, steps, unroll=unroll and not checkpoint)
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

    def _phases(self, mixed: bool) -> list[tuple[Order, int, int]]:
        """The runs of steps that are differentiated alike, each from its first step up to its end."""
        exact = self.steps if self.gradient.exact_steps is None else min(self.gradient.exact_steps, self.steps)
        constant = self.steps - (exact or min(int(mixed), self.steps))
        return [("constant", 0, constant), ("exact" if exact else "mixed", constant, self.steps)]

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
        "Reptile's gradient for the start is no derivative of the adapted weights. Use InnerLoop.outer_loss."
    )


def strongly_typed(weight: Array) -> Array:
    """A Python number would change its type in the first step."""
    return jnp.asarray(weight, jnp.result_type(weight))
