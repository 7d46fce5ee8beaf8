"""α-TIM (Veilleux, Boudiaf, Piantanida and Ben Ayed 2021), a head that also learns from the unlabelled queries.

pₖ(x) = softmaxₖ(−τ/2·‖unit(f(x)) − wₖ‖²).  The wₖ start at the class means, and descend

    the support set's cross-entropy + meanₓ H_α(p(x)) − H_α(meanₓ p(x)),   H_α(p) = (1 − Σₖ pₖ^α)/(α − 1).

The second term makes each query's answer confident, and the third spreads the answers over the classes. At α = 1 the
entropy is Shannon's, as in TIM (Boudiaf et al. 2020), which presses hard for classes of equal size.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import optax
from jax import Array

from metajax.core import losses
from metajax.core.batches import masked_mean
from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Amount, Whole
from metajax.core.inner_loop import InnerLoop
from metajax.core.learner import Learner
from metajax.core.rules import Rule
from metajax.core.types import Tree
from metajax.methods.metric.heads import Head, unit
from metajax.methods.metric.metric_based import MetricLearner, metric_based
from metajax.methods.metric.protonet import prototypes
from metajax.methods.recipe import Method, Task, by_kind
from metajax.methods.transfer import SUPERVISED, pretraining

DEFAULT_INNER = optax.adam(1e-4)


def alpha_tim(
    model: Any,
    alpha: float = 5.0,
    inner: Rule | optax.GradientTransformation = DEFAULT_INNER,
    steps: int = 1_000,
    *,
    temperature: float = 15.0,
    **options: Any,
) -> MetricLearner:
    """Move the class means to fit the queries too, which is transductive. `options` go to `metric_based`.

    It is meant for an embedding that is already trained, or for `pretraining`. Its own loss is differentiated
    through every step.

    Args:
        alpha: a larger one tolerates more unequal classes. The authors take 2 for one shot, and 7 for five.
        steps: with none, this is the nearest class mean, and is inductive.
        temperature: τ.
    """
    require_at_least(0, steps=steps)
    if not all(0 < value < math.inf for value in (alpha, temperature)):
        raise InputError(f"alpha and temperature must be finite and above 0, not {alpha} and {temperature}.")

    def entropy(log_p: Array) -> Array:
        if alpha == 1:
            return -(jnp.exp(log_p) * log_p).sum(-1)
        return (1 - jnp.exp(alpha * log_p).sum(-1)) / (alpha - 1)

    def logits(_: Tree, summary: Tree, queries: Array, real: Any = None) -> Array:
        (z, labels), queries = summary, unit(queries)

        def closeness(w: Array, z: Array) -> Array:
            """Without ‖z‖², which is the same for every class."""
            return losses.hide_absent(temperature * (z @ w.T - jnp.square(w).sum(1) / 2), (labels != 0).any(0))

        def objective(w: Array, *_: Any) -> Array:
            error = losses.cross_entropy(closeness(w, z), labels, (labels != 0).any(1))
            log_p = jax.nn.log_softmax(closeness(w, queries))
            shares = jax.vmap(masked_mean, (1, None))(jnp.exp(log_p), real)
            spread = entropy(jnp.log(jnp.maximum(shares, 1e-12)))
            return error + masked_mean(entropy(log_p), real) - spread

        w = InnerLoop(objective, inner, steps).run(prototypes(z, labels), None, jax.random.key(0)).weights
        return closeness(w, queries)

    return metric_based(model, Head(lambda _, z, labels: (unit(z), labels), logits, transductive=steps > 0), **options)


class AlphaTim(Method, frozen=True):
    """Pre-train, then fit the class means to the unlabelled queries too."""

    name = "alpha-tim"
    title = "α-TIM"
    fixed_ways = False
    defaults = by_kind(SUPERVISED, {"queries": 3, "tasks_per_step": 1, "validation_episodes": 100})

    norm: Literal["running"] = "running"  # it keeps the statistics of its pre-training
    alpha: Amount = 5.0
    inner_rate: Amount = 1e-4
    test_steps: Whole = 1_000

    def learner(self, task: Task) -> Learner:
        model = task.network(None)
        tested = alpha_tim(model, self.alpha, optax.adam(self.inner_rate), self.test_steps, norm=self.norm)
        return pretraining(tested, model, task.classes)

    def inductive(self) -> Method:
        return msgspec.structs.replace(self, test_steps=0)
