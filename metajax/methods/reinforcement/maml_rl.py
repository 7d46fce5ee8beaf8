"""MAML for reinforcement learning (Finn, Abbeel and Levine 2017).

φ = θ + α∇J(θ), from episodes of the policy θ, and θ ascends J(φ), from episodes of φ. The meta-gradient is
(I + α∇²J(θ))∇J(φ). The first episodes depend on θ too, so ∇²J has terms that differentiating the usual
Σ log π · A leaves out. `policy_gradient.py` keeps them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Amount, Count, Whole
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Surrogate
from metajax.core.rules import Rule, as_rule
from metajax.core.types import Aux, Tree
from metajax.data.environments.family import Environments, require_environments
from metajax.methods.recipe import Method, Task, table
from metajax.methods.reinforcement import policy_gradient
from metajax.methods.reinforcement.actions import Distribution, actions_in, distribution
from metajax.methods.reinforcement.agent import Agent, Behaviour, scoring
from metajax.methods.reinforcement.policy_gradient import Experience, expected_return
from metajax.methods.reinforcement.rollouts import Rollouts, as_vectors, roll_out
from metajax.methods.reinforcement.trpo import trpo
from metajax.models.network import as_network


class Samples(NamedTuple):
    inner: tuple[Experience, ...]  # for each gradient step
    outer: Experience


def maml_rl(
    tasks: Environments,
    model: Any,
    inner: Rule | optax.GradientTransformation,
    steps: int = 1,
    *,
    trajectories: int = 20,
    discount: float = 1.0,
    advantage_decay: float = 1.0,
    trace_decay: float = 1.0,
    test_steps: int | None = None,
    test_trajectories: int | None = None,
) -> Agent:
    """Learn a policy that a few steps of policy gradient adapt to a task. Train it with `trpo`, or any optimizer.

    Its score is the return after `steps` steps. `adapt(params, task, key)` takes those steps, and
    `predict(adapted, observations)` gives the likeliest actions.

        tasks = mj.data.navigation()
        policy = mj.models.MLP(2, (64, 64), head_init=jax.nn.initializers.zeros)
        learner = mj.maml_rl(tasks, policy, optax.sgd(3e-4))
        run = mj.train(learner, tasks, mj.trpo(0.01), steps=100, tasks_per_step=20)

    Args:
        model: from rows of observations to a logit for each discrete action, or to the means of real ones. A head
            that starts at zero learns much sooner.
        inner: it descends minus the return of an episode, so its rate must suit the size of the rewards.
        trajectories: the episodes that estimate each gradient.
        advantage_decay: λ of generalised advantage estimation. Below 1, it trusts a linear baseline for less variance.
        trace_decay: 1 keeps all the sampling terms of the meta-gradient. Less is biased, and has less variance.
        test_steps: go on for this many steps in testing, to show the `returns` after each.
        test_trajectories: in place of `trajectories`, in testing.
    """
    require_environments(tasks)
    require_at_least(0, steps=steps)
    require_at_least(steps, test_steps=test_steps)
    require_at_least(1, trajectories=trajectories, test_trajectories=test_trajectories)
    policy_gradient.require_share(discount=discount, advantage_decay=advantage_decay, trace_decay=trace_decay)
    environment, network, rule = tasks.environment, as_network(model), as_rule(inner)
    test_steps, test_trajectories = test_steps or steps, test_trajectories or trajectories

    def init(key: Array, task: Tree) -> Tree:
        reset_key, model_key, rule_key = jax.random.split(key, 3)
        x = jax.vmap(environment.reset, (0, None))(jax.random.split(reset_key, 2), task)[0]
        actions = actions_in(environment.action_space(task))
        weights = {"model": network.init(model_key, x), **actions.weights()}
        outputs, statistics = jax.eval_shape(network.apply, weights["model"], x)
        _require_policy(outputs, statistics, actions.outputs)
        return {"weights": weights, "rule": rule.init(rule_key, weights) if rule.init else {}}

    def policy(weights: Tree, observations: Tree) -> Distribution:
        return distribution(weights, network.apply(weights["model"], observations)[0].astype(float))

    def policy_along(weights: Tree, rollouts: Rollouts) -> Distribution:
        rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rollouts.observations)
        return jax.tree.map(lambda a: a.reshape(*rollouts.rewards.shape, -1), policy(weights, rows))

    def explore(weights: Tree, task: Tree, key: Array, count: int) -> Experience:
        weights = lax.stop_gradient(weights)
        rollouts = roll_out(environment, task, lambda _, x: (None, policy(weights, x)), key, count, tasks.horizon)
        return policy_gradient.with_advantages(
            rollouts, discount, as_vectors(rollouts.observations, 2), advantage_decay
        )

    def objective(weights: Tree, experience: Experience, _: Array) -> Array:
        return -expected_return(policy_along(weights, experience.rollouts), experience, trace_decay)

    def improve(params: Tree, weights: Tree, state: Tree, experience: Experience) -> tuple[Tree, Tree]:
        """One step at a time, since each has episodes of its own, which a line search replays."""
        loop = InnerLoop(objective, rule, steps=1)
        return loop.run(weights, experience, jax.random.key(0), rule_params=params["rule"], rule_state=state)[:2]

    def practise(params: Tree, task: Tree, key: Array, count: int, steps: int) -> tuple[Tree, list[Experience]]:
        weights, state, experiences = params["weights"], None, []
        for step in range(steps):
            experiences.append(explore(weights, task, jax.random.fold_in(key, step), count))
            weights, state = improve(params, weights, state, experiences[-1])
        return weights, [*experiences, explore(weights, task, jax.random.fold_in(key, steps), count)]

    def outcome(weights: Tree, outer: Experience) -> tuple[Array, Distribution]:
        adapted = policy_along(weights, outer.rollouts)
        return -expected_return(adapted, outer), adapted

    def loss(params: Tree, task: Tree, key: Array) -> tuple[Array, Aux]:
        weights, experiences = practise(params, task, key, trajectories, steps)
        *inner, outer = experiences
        metrics = {"return": outer.rollouts.mean_return, "return_before": experiences[0].rollouts.mean_return}
        return outcome(weights, outer)[0], Aux(metrics, samples=Samples(tuple(inner), outer))

    def replay(params: Tree, samples: Samples) -> tuple[Array, Distribution]:
        weights, state = params["weights"], None
        for experience in samples.inner:
            weights, state = improve(params, weights, state, experience)
        return outcome(weights, samples.outer)

    def behave(params: Tree, task: Tree, key: Array) -> Behaviour:
        stages = [
            Behaviour(rollouts.observations, rollouts.rewards, jnp.where(rollouts.running, stage, -1))
            for stage, (rollouts, _) in enumerate(practise(params, task, key, test_trajectories, test_steps)[1])
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stages)

    def predict(adapted: Tree, observations: Tree) -> Array:
        weights, task = adapted
        likeliest = policy(weights, observations).choose(noise=jnp.zeros(()))
        return jax.vmap(actions_in(environment.action_space(task)).action)(likeliest)

    return Agent(
        init=init,
        loss=loss,
        adapt=lambda params, task, key: (practise(params, task, key, test_trajectories, steps)[0], task),
        predict=predict,
        test=scoring(behave, test_steps + 1, lambda returns: returns[steps]),
        surrogate=Surrogate(replay, lambda new, samples: policy_gradient.mean_divergence(new, samples.outer.rollouts)),
        behave=behave,
        stage="gradient steps",
    )


def _require_policy(outputs: Tree, statistics: Tree, needed: int) -> None:
    if getattr(outputs, "shape", ())[1:] != (needed,):
        raise InputError(
            f"The environment's actions need a model with {needed} outputs for each observation, but for two it "
            f"gives {jax.tree.map(jnp.shape, outputs)}."
        )
    if jax.tree.leaves(statistics):
        raise InputError("A policy cannot have batch norm or other state: an action must depend on one observation.")


class MamlTrpo(Method, frozen=True):
    """Reinforcement learning: MAML, with TRPO as the outer optimizer.

    Its `outer_rate` is the bound on the KL divergence of a step.
    """

    name = "maml-trpo"
    title = "MAML with TRPO"
    defaults = table(
        ("inner_rate", "width", "steps", "tasks_per_step", "outer_rate", "validate_every", "validation_episodes"),
        control=(3e-4, 64, 400, 12, 0.03, 50, 150),
        bandits=(5.0, 16, 100, 100, 0.02, 25, 2_000),
    )
    inner_rate: Amount = 3e-4
    inner_steps: Whole = 1
    test_steps: Whole = 3
    trajectories: Count = 20
    test_trajectories: Count = 40
    discount: Amount = 1.0
    advantage_decay: Amount = 0.9
    trace_decay: Amount = 1.0

    def learner(self, task: Task) -> Agent:
        assert task.environments
        tasks = task.environments
        # As in the paper, the steps beyond those that were trained are half as long.
        rate = optax.piecewise_constant_schedule(self.inner_rate, {self.inner_steps: 0.5})
        actions = actions_in(tasks.environment.action_space(tasks.sample(jax.random.key(0))))
        return maml_rl(
            tasks,
            task.network(actions.outputs, zero_head=True),
            optax.sgd(rate),
            self.inner_steps,
            trajectories=self.trajectories,
            discount=self.discount,
            advantage_decay=self.advantage_decay,
            trace_decay=self.trace_decay,
            test_steps=max(self.test_steps, self.inner_steps),
            test_trajectories=self.test_trajectories,
        )

    def optimizer(self, rate: optax.Schedule) -> optax.GradientTransformation:
        return trpo(rate)
