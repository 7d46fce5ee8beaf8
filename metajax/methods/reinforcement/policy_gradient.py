"""An estimate of the expected return whose derivatives of every order are unbiased (Loaded DiCE, Farquhar et al. 2019).

With ρₜ = π(aₜ|sₜ)/π_old(aₜ|sₜ), which is 1 but has derivatives, and an advantage Aₜ,

    J ≈ mean over episodes of  Σₜ (ρₜ − 1) · Πₖ₍ₖ<ₜ₎ ρₖ^(λ^(t−k)) · Aₜ  +  the return.

The gradient is REINFORCE's at any λ. The second derivative, which a meta-gradient needs, also depends on how earlier
actions led to sₜ. λ = 1 has all of that, and λ = 0 drops it for less variance (Rothfuss et al. 2019).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from metajax.core.errors import InputError
from metajax.methods.reinforcement.actions import Distribution
from metajax.methods.reinforcement.rollouts import Rollouts

FOLDS = 4
RIDGE = 1e-4  # as a share of each feature's own sum of squares


class Experience(NamedTuple):
    rollouts: Rollouts
    advantages: Array  # [steps, episodes]; zero once the episode has ended


def with_advantages(
    rollouts: Rollouts, discount: float, features: Array | None = None, decay: float = 1.0
) -> Experience:
    """Aₜ = γᵗ Σₖ (γ·decay)ᵏ δₜ₊ₖ, with δₜ = rₜ + γb(sₜ₊₁) − b(sₜ) (Schulman et al. 2016).

    The baseline b is linear in powers of the time and of `features[steps, episodes, :]`. With a `decay` of 1, the sum
    is the return to come less b(sₜ), which is unbiased however poor b is.
    """
    steps, episodes = rollouts.rewards.shape
    to_go = _decaying_sums(rollouts.rewards, discount, reverse=True)
    time = jnp.linspace(-1, 1, steps)[:, None, None] ** jnp.arange(4)
    columns = [jnp.broadcast_to(time, (steps, episodes, 4)), *([] if features is None else [features, features**2])]
    baseline = _held_out_fit(jnp.concatenate(columns, -1) * rollouts.running[..., None], to_go)
    errors = rollouts.rewards + discount * jnp.pad(baseline[1:], [(0, 1), (0, 0)]) - baseline
    advantages = _decaying_sums(errors, discount * decay, reverse=True)
    return Experience(rollouts, discount ** jnp.arange(steps)[:, None] * advantages)


def expected_return(policy: Distribution, experience: Experience, trace_decay: float = 0.0) -> Array:
    """J for the `policy` at the experience's observations. At λ = 0, it is TRPO's surrogate."""
    rollouts, advantages = experience
    log_ratios = policy.log_probability(rollouts.choices) - rollouts.policy.log_probability(rollouts.choices)
    log_ratios = jnp.where(rollouts.running, log_ratios, 0)
    gains = jnp.expm1(log_ratios) * advantages
    if trace_decay:
        gains *= jnp.exp(_decaying_sums(log_ratios, trace_decay) - log_ratios)
    return rollouts.mean_return + gains.sum(0).mean()


def mean_divergence(policy: Distribution, rollouts: Rollouts) -> Array:
    """KL(the policy that acted ‖ `policy`), over the steps that were taken."""
    return jnp.mean(rollouts.policy.divergence(policy), where=rollouts.running)  # type: ignore[arg-type]


def require_share(**shares: float) -> None:
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {share}.")


def _held_out_fit(x: Array, y: Array) -> Array:
    """Least squares on the other episodes. A baseline that had seen an episode's actions would bias its gradient."""
    episodes, size = x.shape[1:]
    fold = jax.nn.one_hot(jnp.arange(episodes) % FOLDS, FOLDS)

    def over_other_folds(products: Array) -> Array:
        return jnp.tensordot(1 - fold, products, (0, 0), precision="highest")

    gram = over_other_folds(jnp.einsum("tei,tej->eij", x, x, precision="highest"))
    target = over_other_folds(jnp.einsum("tei,te->ei", x, y, precision="highest"))
    gram += jnp.eye(size) * RIDGE * (gram + 1)
    coefficients = jnp.linalg.solve(gram, target[..., None])[..., 0]
    return (x * (fold @ coefficients)).sum(-1)


def _decaying_sums(values: Array, factor: float, reverse: bool = False) -> Array:
    def add(total: Array, value: Array) -> tuple[Array, Array]:
        total = value + factor * total
        return total, total

    return lax.scan(add, jnp.zeros_like(values[0]), values, reverse=reverse)[1]
