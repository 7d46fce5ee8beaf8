"""metajax's side of hypergradient.py. Distillation and reweighting are the learners of the papers' scripts."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypergradient import DECAYS, INNER_STEPS, RATE, SOLVER_STEPS, inputs

import metajax as mj

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
KEY = jax.random.key(0)


def from_script(name):
    return runpy.run_path(str(EXPERIMENTS / f"{name}.py"))[name]


def loss(name, learned, fixed):
    if name == "reweighting":
        learner = from_script(name)(mj.models.LeNet(), mj.Batch(*fixed["trusted"]))
        return learner.loss(learned, mj.Batch(*fixed["train"]), KEY)[0]
    if name == "distillation":
        model = mj.as_network(mj.models.LeNet())._replace(init=lambda key, x: fixed["start"])
        learner, _ = from_script(name)(model, KEY, 10, 10, soft=False, rate=RATE)
        return learner.loss(learned, mj.Batch(*fixed["real"]), KEY)[0]

    def objective(weights, batch, key):
        penalty = (jnp.exp(learned["log_decays"]) * weights**2).sum() / 2
        return mj.losses.cross_entropy(batch[0] @ weights.T, batch[1]) + penalty

    gradient = mj.gradients.implicit(0, SOLVER_STEPS) if DECAYS[name][2] else mj.gradients.unrolled()
    loop = mj.InnerLoop(objective, optax.sgd(RATE), INNER_STEPS, gradient=gradient)
    x, y = fixed["validation"]
    return mj.losses.cross_entropy(x @ loop.run(jnp.zeros((10, x.shape[1])), fixed["train"], KEY).weights.T, y)


def variants(name):
    return ["jit"]


def prepare(name, variant):
    (learned, fixed), optimizer = jax.device_put(inputs(name)), optax.adam(1e-4)
    carry = learned, optimizer.init(learned)

    @jax.jit
    def update(learned, opt_state, fixed):
        grads = jax.grad(loss, 1)(name, learned, fixed)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(learned, updates), opt_state), grads

    def step():
        nonlocal carry
        carry, grads = jax.block_until_ready(update(*carry, fixed))
        return grads

    return step, lambda grads: np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)])
