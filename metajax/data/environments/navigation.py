"""2D navigation, as in the code of MAML's authors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.data.environments.family import Box, Environments

SPEED, REACH, HORIZON = 0.1, 0.01, 100


class Navigation:
    """The state and the observation are the position, and the parameters are the goal."""

    def reset(self, key: Array, goal: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, key: Array, position: Array, action: Array, goal: Array) -> tuple[Any, ...]:
        position = position + jnp.clip(action, -SPEED, SPEED)
        reward, done = -jnp.linalg.norm(position - goal), (jnp.abs(position - goal) < REACH).all()
        position = jnp.where(done, self.reset(key, goal)[1], position)  # gymnax starts the next episode at once
        return position, position, reward, done, {}

    def action_space(self, goal: Array) -> Box:
        return Box(-SPEED, SPEED, (2,))


def navigation() -> Environments:
    """A point leaves the origin for a hidden goal in [−0.5, 0.5]², and earns minus its distance at each step.

    It moves at most 0.1 along each axis. An episode ends within 0.01 of the goal on both axes, or after 100 steps.
    """

    def draw(key: Array) -> Array:
        return jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5)

    return Environments(Navigation(), draw, HORIZON, goal=lambda goal: goal, fingerprint="navigation")
