"""Bernoulli bandits, as in the RL² paper."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import require_at_least
from metajax.data.environments.family import Discrete, Environments


class Bandit:
    """An episode is one pull. The parameters are each arm's chance of paying 1, and there is nothing to observe."""

    def reset(self, key: Array, chances: Array) -> tuple[Array, None]:
        return jnp.ones(1), None  # not 0, at which a fresh network's hidden units have no gradient

    def step(self, key: Array, state: None, arm: Array, chances: Array) -> tuple[Any, ...]:
        return *self.reset(key, chances), jax.random.bernoulli(key, chances[arm]).astype(float), jnp.array(True), {}

    def action_space(self, chances: Array) -> Discrete:
        return Discrete(len(chances))


def bandits(arms: int = 5) -> Environments:
    """Bandits whose arms each pay 1 with a hidden chance that is uniform in [0, 1]. An episode is one pull."""
    require_at_least(2, arms=arms)
    return Environments(Bandit(), lambda key: jax.random.uniform(key, (arms,)), 1, fingerprint=f"bandits-{arms}")
