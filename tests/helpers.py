"""Small models, tasks and comparisons that several test files share."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from click.testing import CliRunner

import metajax as mj
from metajax.apps.cli import main

KEY = jax.random.key(0)
SUPERVISED = [name for name, method in mj.recipes.METHODS.items() if "control" not in method.defaults]


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def distance(a, b):
    return float(optax.tree.norm(optax.tree.sub(*jax.device_get((a, b)))))


def blobs(classes=30, examples=12, features=6, seed=0):
    """Classes that differ in two features, among others that are noise: there is something to meta-learn."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(classes, examples, features)) * np.r_[0.1, 0.1, np.full(features - 2, 1.5)]
    x[..., :2] += random.normal(size=(classes, 1, 2))
    return mj.data.from_arrays(x.reshape(-1, features).astype("float32"), np.arange(classes).repeat(examples))


def random_episode(shape=(6,), ways=3, shots=2, queries=2, seed=0):
    random = np.random.default_rng(seed)
    return mj.Episode(
        *(
            mj.Batch(
                jnp.asarray(random.normal(size=(ways * each, *shape))), jnp.tile(jnp.arange(ways), each), ways=ways
            )
            for each in (shots, queries)
        )
    )


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def padded(batch, rows=3):
    """Padding in front and behind, filled with the worst that it could hold."""
    x = jnp.pad(batch.x, [(1, rows - 1)] + [(0, 0)] * (batch.x.ndim - 1), constant_values=jnp.nan)
    y = jnp.pad(batch.y, [(1, rows - 1)] + [(0, 0)] * (batch.y.ndim - 1), constant_values=-7)
    return batch._replace(x=x, y=y, mask=jnp.pad(jnp.ones(len(batch.x), bool), (1, rows - 1)))


def meta_gradient(learner, params, episode, key=KEY, **state):
    return jax.jit(jax.grad(learner.loss, has_aux=True))(params, episode, key, **state)[0]


def assert_matches_finite_differences(learner, episode):
    """Along three random directions; call it under float64."""
    params = optax.tree.cast(learner.init(KEY, episode), jnp.float64)
    gradient = meta_gradient(learner, params, episode)
    loss = jax.jit(lambda step, way: learner.loss(optax.tree.add_scale(params, step, way), episode, KEY)[0])
    for key in jax.random.split(KEY, 3):
        way = optax.tree.random_like(key, params)
        slope = (loss(1e-7, way) - loss(-1e-7, way)) / 2e-7
        np.testing.assert_allclose(optax.tree.vdot(gradient, way), slope, rtol=1e-5, atol=1e-8)


def smooth_net(outputs=3, **options):
    return mj.models.MLP(outputs, (16,), activation=nn.tanh, **options)


LINEAR = mj.Model(init=lambda key, x: jax.random.normal(key, x.shape[1:]), apply=lambda w, x: x @ w)


def linear_episode(seed=0, features=3, rows=8):
    random = np.random.default_rng(seed)
    return mj.Episode(
        *(
            mj.Batch(jnp.asarray(random.normal(size=(rows, features))), jnp.asarray(random.normal(size=rows)))
            for _ in "sq"
        )
    )


def least_squares(batch):
    """(H, b) such that the gradient of LINEAR's mean squared error is Hw − b."""
    x, y = np.asarray(batch.x), np.asarray(batch.y)
    return 2 * x.T @ x / len(x), 2 * x.T @ y / len(x)


def metajax(command):
    return CliRunner().invoke(main, command, catch_exceptions=False)


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def maml_by_hand(apply, loss, params, episode, rate=0.1, steps=1, adapts=None):
    """The query loss after some SGD steps, and its gradient, with nothing of metajax's."""
    (x, y, _), (query_x, query_y, _) = episode[:2]
    adapts = jax.tree.map(lambda _: True, params) if adapts is None else adapts

    def query_loss(weights):
        for _ in range(steps):
            grads = jax.grad(lambda w: loss(apply(w, x), y))(weights)
            weights = jax.tree.map(lambda w, g, moves: w - moves * rate * g, weights, grads, adapts)
        return loss(apply(weights, query_x), query_y)

    return jax.jit(jax.value_and_grad(query_loss))(params)


def head_of(model, x):
    network = mj.as_network(model)
    weights = jax.eval_shape(network.init, KEY, x)
    chosen = mj.adapters.select("head", weights, lambda w, x: network.apply(w, x)[0], x)
    return {path for path, flag in zip(mj.adapters.paths(weights), jax.tree.leaves(chosen), strict=True) if flag}
