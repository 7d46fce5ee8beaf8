"""Families of optimization problems, on which an optimizer is trained and judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from metajax.core import losses
from metajax.core.batches import as_inputs
from metajax.core.inner_loop import InnerLoop, Objective
from metajax.core.rules import Rule
from metajax.core.types import Batch, Tree
from metajax.models.network import as_network

START_SCALE = 0.01  # of the normal weights that the paper's problems start from


class Problem(NamedTuple):
    """Any loss to minimise. It is also the source of tasks for `train`."""

    sample: Callable[[Array], tuple[Tree, Tree]]  # key -> (starting weights, the data of one instance)
    loss: Objective  # (weights, data, key) -> scalar


def quadratics(size: int = 10) -> Problem:
    """‖Wθ − y‖², with W and y uniform in [0, 1] as in the authors' code."""

    def sample(key: Array) -> tuple[Tree, Tree]:
        start_key, data_key = jax.random.split(key)
        data = jax.random.uniform(data_key, (size + 1, size))
        return START_SCALE * jax.random.normal(start_key, (size,)), (data[1:], data[0])

    return Problem(sample, lambda theta, data, _: jnp.square(data[0] @ theta - data[1]).sum())


def supervised(model: Any, examples: Batch, batch_size: int = 128, loss: losses.Loss = losses.cross_entropy) -> Problem:
    """Training `model`, from its own random initialisation, on random mini-batches of `examples`."""
    network, x, y = as_network(model), jnp.asarray(examples.x), jnp.asarray(examples.y)

    def batch_loss(weights: Tree, _: None, key: Array) -> Array:
        batch_key, dropout_key = jax.random.split(key)
        chosen = jax.random.randint(batch_key, (batch_size,), 0, len(x))
        outputs, _ = network.apply(weights, as_inputs(x[chosen]), key=dropout_key)
        return losses.with_metrics(loss, outputs, Batch(None, y[chosen]))[0]

    return Problem(lambda key: (network.init(key, as_inputs(x[:2])), None), batch_loss)


def loss_curve(
    problem: Problem, inner: Rule | optax.GradientTransformation, steps: int, key: Array, rule_params: Tree = None
) -> Array:
    """`[steps + 1]`: the loss of one instance after 0, 1, ... steps. `vmap` it over keys for many."""
    sample_key, run_key = jax.random.split(key)
    weights, data = problem.sample(sample_key)
    return InnerLoop(problem.loss, inner, steps + 1).run(weights, data, run_key, rule_params=rule_params).losses
