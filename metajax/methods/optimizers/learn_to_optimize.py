"""Learning to learn by gradient descent by gradient descent (Andrychowicz et al. 2016).

θₜ₊₁ = rule_φ(θₜ, ∇f(θₜ)),  and φ descends the mean of f(θₜ). Each outer step covers one truncation of each
problem, whose weights and rule state carry over to the next.

Persistent evolution strategies (Vicol, Metz and Sohl-Dickstein 2021) run it at φ ± ε, add ε to ξ, and take
ξ·(L₊ − L₋)/2σ² as the gradient. Unlike truncated backpropagation, that accounts for earlier truncations.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.gradients import Evolution, Gradient, first_order, only_derivative
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Learner
from metajax.core.metrics import LOSS
from metajax.core.rules import Rule
from metajax.core.types import Aux, Metrics, Tree
from metajax.methods.optimizers.problems import Problem

FIRST_ORDER = first_order()


def learn_to_optimize(
    rule: Rule,
    problem: Problem,
    horizon: int = 100,
    unroll: int = 20,
    gradient: Gradient | Evolution = FIRST_ORDER,
    emphasis: float = 0.0,
) -> Learner:
    """Train `rule` to minimise `problem` in `horizon` steps. Pass the problem to `train` as its tasks too.

    `params` are the rule's. `evaluate` scores the loss after `horizon` steps on new instances.

    Args:
        unroll: inner steps in each outer step.
        gradient: the default treats ∇f as a constant, as the paper does. See also `gradients.evolution`.
        emphasis: the loss after step t counts (t / horizon)^emphasis. Above 0, the end matters more than speed.
    """
    require_at_least(1, horizon=horizon, unroll=unroll)
    if horizon % unroll:
        raise InputError(f"The horizon of {horizon} steps must be a whole number of unrolls of {unroll}.")
    if not (isinstance(rule, Rule) and (init_rule := rule.init)):
        raise InputError("The rule has no parameters to learn. Choose one from metajax.optimizers.")
    if isinstance(gradient, Gradient) and gradient.estimator:
        raise InputError("Implicit and Reptile gradients ignore the inner steps, so they cannot train a rule.")
    sigma = gradient.sigma if isinstance(gradient, Evolution) else None

    def advance(params: Tree, at: Tree, data: Tree, key: Array, steps: int) -> tuple[Array, Tree]:
        """The loss after each step, and where they end."""
        loop = InnerLoop(
            problem.loss, rule, steps, gradient=gradient if isinstance(gradient, Gradient) else FIRST_ORDER
        )
        loop_key, last_key = jax.random.split(key)
        end = loop.descend(at[0], data, loop_key, rule_params=params, rule_state=at[1])
        return jnp.append(end.losses[1:], problem.loss(end.weights, data, last_key)), end[:2]

    def fresh(params: Tree, instance: Tree) -> Tree:
        weights, data = instance
        carry = {"at": (weights, rule.start(params, weights)), "data": data, "step": jnp.int32(0)}
        if sigma is None:
            return carry
        return {
            **carry,
            "at": jax.tree.map(lambda a: jnp.stack([a, a]), carry["at"]),
            "xi": optax.tree.zeros_like(params),
        }

    def init_carry(params: Tree, instance: Tree, key: Array) -> Tree:
        # Slots restart at different times, so that each outer step sees early and late truncations.
        return {
            **fresh(params, instance),
            "step": unroll * jax.random.randint(key, (), 0, horizon // unroll, jnp.int32),
        }

    def loss(params: Tree, instance: Tree, key: Array, carry: Tree = None) -> tuple[Array, Aux]:
        new = fresh(params, instance)
        carry = new if carry is None else optax.tree.where(carry["step"] >= horizon, new, carry)
        noise_key, key = jax.random.split(key)

        def truncation(params: Tree, at: Tree) -> tuple[Array, Tree]:
            each, at = advance(params, at, carry["data"], key, unroll)
            return (each * ((carry["step"] + 1 + jnp.arange(unroll)) / horizon) ** emphasis).mean(), at

        if sigma is None:
            value, at = truncation(params, carry["at"])
        else:
            noise = optax.tree.scale(sigma, optax.tree.random_like(noise_key, params))
            pair = jax.tree.map(lambda p, e: jnp.stack([p + e, p - e]), lax.stop_gradient(params), noise)
            (plus, minus), at = jax.vmap(truncation)(pair, lax.stop_gradient(carry["at"]))
            carry = {**carry, "xi": optax.tree.add(carry["xi"], noise)}
            estimate = optax.tree.scale((plus - minus) / (2 * sigma**2), carry["xi"])
            value = (plus + minus) / 2 + only_derivative(estimate, params)
        return value, Aux({}, carry=lax.stop_gradient({**carry, "at": at, "step": carry["step"] + unroll}))

    def test(params: Tree, instance: Tree, key: Array) -> Metrics:
        weights, data = instance
        return {"loss": advance(params, (weights, None), data, key, horizon)[0][-1]}

    def init(key: Array, instance: Tree) -> Tree:
        return init_rule(key, instance[0])

    return Learner(init=init, loss=loss, init_carry=init_carry, test=test, score=LOSS)
