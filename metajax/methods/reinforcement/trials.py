"""Several episodes of one task, as a single episode of another environment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core.types import Tree
from metajax.data.environments.family import Environments, transition
from metajax.methods.reinforcement.actions import actions_in


class Percept(NamedTuple):
    """An observation, and how the step before it went."""

    observation: Tree
    action: Array
    reward: Array
    ended: Array  # whether that step was the last of an episode


class Trial(NamedTuple):
    """An environment that is done after `episodes` episodes of one of the `tasks`."""

    tasks: Environments
    episodes: int

    def action_space(self, task: Tree) -> Any:
        return self.tasks.environment.action_space(task)

    def reset(self, key: Array, task: Tree) -> tuple[Percept, Tree]:
        observation, state = self.tasks.environment.reset(key, task)
        no_action = jnp.zeros(actions_in(self.action_space(task)).outputs)
        return Percept(observation, no_action, jnp.zeros(()), jnp.array(False)), (state, jnp.int32(0), jnp.int32(0))

    def step(self, key: Array, state: Tree, action: Array, task: Tree) -> tuple[Any, ...]:
        (state, time, episode), (step_key, reset_key) = state, jax.random.split(key)
        observation, state, reward, done = transition(self.tasks.environment, step_key, state, action, task)
        ended = done | (time + 1 == self.tasks.horizon)
        observation, state = optax.tree.where(
            ended, tuple(self.tasks.environment.reset(reset_key, task)), (observation, state)
        )
        percept = Percept(observation, actions_in(self.action_space(task)).features(action), reward, ended)
        episode += ended
        return percept, (state, jnp.where(ended, 0, time + 1), episode), reward, episode == self.episodes, {}
