"""A problem small enough to enumerate: two rooms, two actions and at most three steps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import metajax as mj

HORIZON = 3
PLANS = np.array(list(itertools.product(range(2), repeat=HORIZON)))
REWARDS = np.array([[1.0, -0.5], [0.3, 3.0]])  # by room and action
TABLE = mj.Model(init=lambda key, x: jax.random.normal(key, (2, 2)), apply=lambda logits, rooms: logits[rooms])


class Corridor:
    """Action 1 leads to the second room, where action 0 ends the episode. The task is the table of rewards."""

    def reset(self, key, rewards):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, room, action, rewards):
        return action, action, rewards[room, action], (room == 1) & (action == 0), {}

    def action_space(self, rewards):
        return mj.data.Discrete(2)


CORRIDORS = mj.data.Environments(Corridor(), lambda key: jax.random.normal(key, (2, 2)), HORIZON)
# Each plan of actions, as arrays of [plans, steps].
ROOMS = np.pad(PLANS[:, :-1], [(0, 0), (1, 0)])
RUNNING = np.pad((ROOMS == 1) & (PLANS == 0), [(0, 0), (1, 0)])[:, :-1].cumsum(1) == 0


def chances(logits):
    """Of each plan. Actions after the end change nothing, and their chances add up to 1."""
    return jax.nn.softmax(logits)[ROOMS, PLANS].prod(1)


def exact_return(logits, discount=1.0):
    return chances(logits) @ (REWARDS[ROOMS, PLANS] * RUNNING @ discount ** np.arange(HORIZON))
