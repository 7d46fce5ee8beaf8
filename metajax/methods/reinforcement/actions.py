"""A policy's distribution over actions, for each of gymnax's two spaces."""

import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Tree


class Categorical(NamedTuple):
    logits: Array  # [..., n]

    def choose(self, noise: Array) -> Array:
        return (self.logits + noise).argmax(-1)

    def log_probability(self, choice: Array) -> Array:
        return jnp.take_along_axis(jax.nn.log_softmax(self.logits), choice[..., None], -1)[..., 0]

    def divergence(self, other: "Categorical") -> Array:
        """KL(self ‖ other)."""
        own, others = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return (jnp.exp(own) * (own - others)).sum(-1)


class Gaussian(NamedTuple):
    mean: Array  # [..., n]
    log_deviation: Array  # [..., n]

    def choose(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_deviation) * noise

    def log_probability(self, choice: Array) -> Array:
        standard = (choice - self.mean) * jnp.exp(-self.log_deviation)
        return -(standard**2 / 2 + self.log_deviation + math.log(2 * math.pi) / 2).sum(-1)

    def divergence(self, other: "Gaussian") -> Array:
        """KL(self ‖ other)."""
        shift = (self.mean - other.mean) * jnp.exp(-other.log_deviation)
        wider = self.log_deviation - other.log_deviation
        return ((shift**2 + jnp.expm1(2 * wider)) / 2 - wider).sum(-1)


Distribution = Categorical | Gaussian


def distribution(weights: Tree, outputs: Array) -> Distribution:
    """What a model's outputs mean, given a policy's `weights`, which include those of its space."""
    if "log_deviation" in weights:
        return Gaussian(outputs, jnp.broadcast_to(weights["log_deviation"], outputs.shape))
    return Categorical(outputs)


class Choices(NamedTuple):
    """One of `outputs` actions, for each of which the model gives a logit."""

    outputs: int

    def weights(self) -> Tree:
        return {}

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*shape, self.outputs))

    def action(self, choice: Array) -> Array:
        return choice.astype(jnp.int32)

    def features(self, action: Array) -> Array:
        return jax.nn.one_hot(action, self.outputs)


class Amounts(NamedTuple):
    """Real numbers, for which the model gives means. −1 to 1 spans a bounded one's range, and the rest is clipped."""

    low: Array
    high: Array

    @property
    def outputs(self) -> int:
        return self.low.size

    def weights(self) -> Tree:
        return {"log_deviation": jnp.zeros(self.outputs)}

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*shape, self.outputs))

    def action(self, choice: Array) -> Array:
        centre, radius = self._range()
        return jnp.clip(centre + radius * choice.reshape(self.low.shape), self.low, self.high)

    def features(self, action: Array) -> Array:
        centre, radius = self._range()
        return ((action - centre) / radius).ravel()

    def _range(self) -> tuple[Array, Array]:
        radius = (self.high - self.low) / 2  # which is infinite too where gymnax writes the largest float for none
        scaled = jnp.isfinite(radius) & (radius > 0)
        return jnp.where(scaled, self.low + radius, 0), jnp.where(scaled, radius, 1)


@runtime_checkable
class _Discrete(Protocol):
    n: int


@runtime_checkable
class _Box(Protocol):
    low: Any
    high: Any
    shape: tuple[int, ...]


def actions_in(space: Any) -> Choices | Amounts:
    """The spaces of metajax and of gymnax have the same fields, but no common base."""
    if isinstance(space, _Discrete):
        return Choices(int(space.n))
    if isinstance(space, _Box):
        return Amounts(*(jnp.broadcast_to(jnp.asarray(bound, float), space.shape) for bound in (space.low, space.high)))
    raise InputError(f"An action space is a Discrete(n) or a Box(low, high, shape), not a {type(space).__name__}.")
