"""Episodes of a policy in one task, as one compiled loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.batches import as_column
from metajax.core.types import Tree
from metajax.data.environments.family import Environment, transition
from metajax.methods.reinforcement.actions import Distribution, actions_in

Policy = Callable[[Tree, Tree], tuple[Tree, Distribution]]  # (memory, observations) -> (memory, distribution)


class Rollouts(NamedTuple):
    """Every array starts `[steps, episodes]`. Nothing here has a derivative."""

    observations: Tree
    policy: Distribution  # from which each choice was drawn
    choices: Array  # before they are scaled and clipped into actions
    rewards: Array  # zero once the episode has ended
    running: Array  # False once it has

    @property
    def mean_return(self) -> Array:
        return self.rewards.sum(0).mean()


def roll_out(
    environment: Environment, task: Tree, policy: Policy, key: Array, episodes: int, horizon: int, memory: Tree = None
) -> Rollouts:
    """Run `episodes` episodes side by side, for `horizon` steps."""
    actions = actions_in(environment.action_space(task))
    reset_key, step_key, noise_key = jax.random.split(key, 3)

    def move(key: Array, state: Tree, choice: Array) -> Tree:
        return transition(environment, key, state, actions.action(choice), task)

    def step(carry: Tree, draws: Tree) -> tuple[Tree, Rollouts]:
        (observations, states, memory, running), (keys, noise) = carry, draws
        memory, distribution = lax.stop_gradient(policy(memory, observations))
        choices = distribution.choose(noise)
        *moved, rewards, done = jax.vmap(move)(keys, states, choices)
        going_on = running & ~done

        # An episode that has ended stays where it was, since a step beyond its end may give anything.
        def kept(new: Array, old: Array) -> Array:
            return jnp.where(as_column(going_on, new.ndim), new, old)

        record = Rollouts(observations, distribution, choices, jnp.where(running, rewards, 0), running)
        return (*jax.tree.map(kept, moved, [observations, states]), memory, going_on), record

    start = jax.vmap(environment.reset, (0, None))(jax.random.split(reset_key, episodes), task)
    # Drawn at once, which is several times faster than in each step.
    draws = jax.random.split(step_key, (horizon, episodes)), actions.noise(noise_key, (horizon, episodes))
    return lax.scan(step, (*start, memory, jnp.ones(episodes, bool)), draws)[1]


def as_vectors(observations: Tree, axes: int) -> Array:
    """All the numbers of each observation in a row, keeping so many leading `axes`."""
    leaves = map(jnp.asarray, jax.tree.leaves(observations))
    return jnp.concatenate([leaf.reshape(*leaf.shape[:axes], -1).astype(float) for leaf in leaves], -1)
