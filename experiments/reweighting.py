"""Ren, Zeng, Yang and Urtasun 2018, "Learning to Reweight Examples for Robust Deep Learning".

LeNet learns to tell MNIST's 4 from its 9, from 5,000 nines and 25 fours. Five of each, from among those, are the
trusted examples. At every step, an example's weight is wᵢ ∝ max(0, −∂L_trusted(θ − α∇Σεⱼℓⱼ)/∂εᵢ) at ε = 0. The score is
on the 1,991 such test digits, with the last weights. The published figure is a lower bound.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metajax as mj
from metajax.experiments import Row, main

STEPS, BATCH, RATE = 1_000, 100, 1e-3
COUNTS, TRUSTED = {4: 25, 9: 5_000}, 5
MEAN, DEVIATION = 0.1307, 0.3081  # of MNIST's training pixels


def reweighting(model, trusted):
    """A learner whose parameters are the model's weights, and whose task is a batch. With no `trusted`, all count."""
    network = mj.as_network(model)

    def each_loss(weights, batch):
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, batch.x)[0], batch.y)

    def importance(weights, batch, key):
        # The rate cancels when the weights are normalised.
        loop = mj.InnerLoop(lambda w, epsilon, key: epsilon @ each_loss(w, batch), optax.sgd(1.0), steps=1)
        harm = jax.grad(lambda epsilon: each_loss(loop.run(weights, epsilon, key).weights, trusted).mean())
        helps = jax.nn.relu(-harm(jnp.zeros(len(batch.y))))
        return helps / jnp.where(helps.any(), helps.sum(), 1)

    def loss(weights, batch, key):
        if trusted is None:
            return each_loss(weights, batch).mean(), mj.Aux({})
        shares = importance(jax.lax.stop_gradient(weights), batch, key)
        return shares @ each_loss(weights, batch), mj.Aux({"kept": (shares > 0).mean()})

    return mj.Learner(init=lambda key, batch: network.init(key, batch.x), loss=loss)


def digits(split, counts, seed):
    """Up to `counts[digit]` examples of each digit. A smaller count takes the first of the same ones."""
    x, y, _ = mj.data.examples("mnist", split)
    order = np.random.default_rng(seed).permutation(len(y))
    rows = np.concatenate([order[y[order] == digit][:count] for digit, count in counts.items()])
    return mj.Batch((x[rows] - np.float32(MEAN)) / np.float32(DEVIATION), (y[rows] == 9).astype(np.int32))


def accuracy(trial, reweighted):
    model, trusted = mj.models.LeNet(2), digits("train", dict.fromkeys(COUNTS, TRUSTED), trial.seed)
    learner = reweighting(model, trusted if reweighted else None)
    batches = mj.data.minibatches(digits("train", COUNTS, trial.seed), BATCH)
    setup = mj.Setup(learner, batches, optax.sgd(RATE, momentum=0.9), STEPS, 1)
    run = trial.train("reweighted" if reweighted else "plain", setup)
    test = digits("test", dict.fromkeys(COUNTS), 0)
    return mj.Score("accuracy", np.asarray(mj.as_network(model).apply(run.params, test.x)[0].argmax(-1) == test.y))


DEVIATIONS = ["momentum of 0.9", "two logits, not one", "Glorot's initialisation"]
ROWS = {
    "mnist-4-9-reweighted": Row(partial(accuracy, reweighted=True), 90, 8_000, DEVIATIONS),
    "mnist-4-9-plain": Row(partial(accuracy, reweighted=False), None, 8_000, DEVIATIONS),
}

if __name__ == "__main__":
    main(__file__, ROWS)
