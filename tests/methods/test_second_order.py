"""Second derivatives that are taken forwards equal those of a loop written by hand."""

import jax
import jax.numpy as jnp
import optax
import pytest

import metajax as mj
from metajax.core import inner_loop, second_order
from tests.helpers import KEY, assert_close

X = jax.random.normal(KEY, (2, 6, 3))
START = {"a": jnp.linspace(-1, 1, 9).reshape(3, 3), "b": jnp.ones(3)}


@jax.custom_vjp
def reversed_gradient(x):
    return x


@jax.custom_jvp
def straight_through(x):
    return jnp.round(4 * x) / 4


reversed_gradient.defvjp(lambda x: (reversed_gradient(x), None), lambda _, g: (-g,))
straight_through.defjvp(lambda x, t: (jnp.round(4 * x[0]) / 4, t[0]))


@pytest.fixture(autouse=True)
def every_objective_is_large(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(inner_loop, "MOST_STORED_NUMBERS", 0)


def outer_losses(activation):
    """By the inner loop and by hand. They depend on the start, the data, a penalty and the inner losses."""

    def objective(weights, batch, key):
        x, penalty = batch
        return jnp.square(jnp.tanh(activation(x @ weights["a"]) * weights["b"])).mean() + penalty * weights["b"].var()

    def by_loop(start, x, penalty):
        end = mj.InnerLoop(objective, optax.sgd(0.3), 3).run(start, (x, penalty), KEY)
        return jnp.sin(end.weights["a"] * end.weights["b"]).sum() + end.losses.sum()

    def by_hand(weights, x, penalty):
        total = 0
        for _ in range(3):
            loss, grads = jax.value_and_grad(objective)(weights, (x, penalty), KEY)
            weights, total = optax.tree.add_scale(weights, -0.3, grads), total + loss
        return jnp.sin(weights["a"] * weights["b"]).sum() + total

    return by_loop, by_hand


TRANSFORMS = {
    "reverse": lambda f: jax.grad(lambda start, x, penalty: f(start, x[0], penalty), (0, 1, 2)),
    "of tasks": lambda f: jax.grad(lambda *a: jax.vmap(f, (None, 0, None))(*a).sum(), (0, 1, 2)),
    "for each task": lambda f: jax.vmap(jax.grad(f, 2), (None, 0, None)),
    "forward": lambda f: jax.jacfwd(lambda start, x, penalty: f(start, x[0], penalty), (0, 2)),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(lambda start, x, penalty: f(start, x[0], penalty), 2), 2),
    "reverse twice": lambda f: jax.grad(jax.grad(lambda start, x, penalty: f(start, x[0], penalty), 2)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_every_derivative_is_that_of_the_plain_loop(transform):
    ours, plain = (jax.jit(transform(each))(START, X, 0.5) for each in outer_losses(jax.nn.softplus))
    assert_close(ours, plain, 1e-4, 1e-5)


@pytest.mark.parametrize("activation", [jax.nn.relu, reversed_gradient, straight_through])
def test_a_users_own_derivative_rules_keep_the_usual_order(activation):
    by_loop, by_hand = outer_losses(activation)
    assert_close(*(jax.jit(TRANSFORMS["reverse"](each))(START, X, 0.5) for each in (by_loop, by_hand)), 1e-4, 1e-5)
    assert second_order.commutes(jax.make_jaxpr(activation)(X)) == (activation is jax.nn.relu)


def test_it_keeps_no_activations_from_step_to_step(monkeypatch):
    def temporary_bytes():
        gradient = jax.jit(jax.grad(outer_losses(jax.nn.gelu)[0]))
        return gradient.lower(START, jnp.ones((50_000, 3)), 0.5).compile().memory_analysis().temp_size_in_bytes

    forwards = temporary_bytes()
    monkeypatch.setattr(inner_loop, "MOST_STORED_NUMBERS", jnp.inf)
    monkeypatch.setattr(inner_loop, "MOST_UNROLLED_STEPS", 0)
    assert forwards < temporary_bytes() / 2
