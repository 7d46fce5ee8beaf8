"""Few-shot regression on sine waves, as in the MAML paper."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import require_at_least
from metajax.core.sources import STATIC, Source, pytree
from metajax.core.types import Batch, Episode, Tree


@pytree
@dataclass(frozen=True)
class Sinusoids(Source):
    """y = A·sin(x − p), with A in [0.1, 5], p in [0, π] and x in [−5, 5], all uniform."""

    shots: int = field(metadata=STATIC)
    queries: int = field(metadata=STATIC)
    fingerprint = "sinusoid"

    def sample(self, key: Array, state: Tree = None) -> Episode:
        draws = jax.random.uniform(key, (2 + self.shots + self.queries, 1))
        amplitude, phase, x = 0.1 + 4.9 * draws[0], math.pi * draws[1], 10 * draws[2:] - 5
        y = amplitude * jnp.sin(x - phase)
        return Episode(Batch(x[: self.shots], y[: self.shots]), Batch(x[self.shots :], y[self.shots :]))


def sinusoids(shots: int = 10, queries: int = 10) -> Sinusoids:
    """Episodes of `shots` and `queries` points on a random wave. `x` and `y` are `float[n, 1]`."""
    require_at_least(1, shots=shots, queries=queries)
    return Sinusoids(shots, queries)
