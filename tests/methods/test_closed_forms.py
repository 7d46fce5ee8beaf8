"""On least squares, every method's meta-gradient is known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import matrix_power, solve

import metajax as mj
from tests.helpers import KEY, LINEAR, assert_close, distance, least_squares, linear_episode, meta_gradient

THETA, EYE, RATE = np.array([0.5, -1.0, 2.0]), np.eye(3), 0.1
MSE, SGD = mj.losses.mse, optax.sgd(RATE)

pytestmark = pytest.mark.usefixtures("float64")


def descend(episode, steps, rate=RATE):
    hessian, pull = least_squares(episode.support)
    weights = THETA
    for _ in range(steps):
        weights = weights - rate * (hessian @ weights - pull)
    return weights


def slope(batch, weights):
    hessian, pull = least_squares(batch)
    return hessian @ weights - pull


def exact(episode, steps, through):
    contraction = EYE - RATE * least_squares(episode.support)[0]
    return matrix_power(contraction, through) @ slope(episode.query, descend(episode, steps))


def assert_exact(actual, expected):
    assert_close(actual, expected, 1e-9, 1e-10)


@given(st.integers(0, 6), st.integers(0, 7), st.booleans(), st.integers(0, 100))
def test_unrolled_truncated_and_first_order(steps, k, checkpoint, seed):
    episode = linear_episode(seed)
    for gradient, through in [
        (mj.gradients.unrolled(checkpoint), steps),
        (mj.gradients.truncated(k, checkpoint), min(k, steps)),
        (mj.gradients.first_order(), 0),
    ]:
        learner = mj.maml(LINEAR, MSE, SGD, steps, gradient=gradient)
        assert_exact(meta_gradient(learner, THETA, episode), exact(episode, steps, through))


def test_test_steps():
    episode, learner = linear_episode(), mj.maml(LINEAR, MSE, SGD, steps=1, test_steps=4)
    outputs = learner.predict(learner.adapt(THETA, episode.support, KEY), episode.query.x)
    assert_exact(outputs, episode.query.x @ descend(episode, 4))
    assert_exact(learner.loss(THETA, episode, KEY)[0], MSE(episode.query.x @ descend(episode, 1), episode.query.y))


@pytest.mark.parametrize(("gradient", "through"), [(mj.gradients.unrolled(), 1), (mj.gradients.first_order(), 0)])
def test_meta_sgd_moves_its_rates_and_otherwise_equals_maml(gradient, through):
    episode, learner = linear_episode(), mj.meta_sgd(LINEAR, MSE, RATE, gradient=gradient)
    grads = meta_gradient(learner, {**learner.init(KEY, episode), "weights": THETA}, episode)
    assert_exact(grads["rule"], -slope(episode.support, THETA) * slope(episode.query, descend(episode, 1)))
    assert_exact(grads["weights"], exact(episode, 1, through))


def test_reptile_is_the_distance_travelled_and_with_one_step_joint_training():
    episode = linear_episode()
    assert_exact(meta_gradient(mj.reptile(LINEAR, MSE, SGD, 4), THETA, episode), THETA - descend(episode, 4))
    assert_exact(meta_gradient(mj.reptile(LINEAR, MSE, SGD, 1), THETA, episode), RATE * slope(episode.support, THETA))


def test_reptile_carries_adam_only_when_asked():
    adam, first, second = optax.adam(0.1, b1=0.0), linear_episode(0), linear_episode(1)
    carried, reset = (mj.reptile(LINEAR, MSE, adam, 2, carry_inner_state=carry) for carry in (True, False))
    moments = adam.init(THETA)
    for episode in (first, second):
        weights = THETA
        for _ in range(2):
            update, moments = adam.update(slope(episode.support, weights), moments)
            weights = weights + update

    state = carried.loss(THETA, first, KEY)[1].state
    assert_exact(meta_gradient(carried, THETA, second, state=state), THETA - weights)
    assert_exact(carried.adapt(THETA, second.support, KEY, state=state).weights, weights)
    assert distance(meta_gradient(reset, THETA, second), THETA - weights) > 1e-3
    assert reset.loss(THETA, first, KEY)[1].state is None


def test_reptiles_outer_schedule_reaches_both_ends():
    learner, outer = mj.reptile(LINEAR, MSE, SGD, 3), optax.sgd(optax.linear_schedule(1.0, 0.0, 2))
    one, two, three = (
        mj.train(learner, [linear_episode()], outer, n, 1, params=THETA, devices=1).params for n in (1, 2, 3)
    )
    assert_exact(one, descend(linear_episode(), 3))
    assert distance(one, two) > 1e-3
    assert_exact(three, two)


def test_implicit_gradient():
    episode, strength = linear_episode(), 2.0
    hessian, pull = least_squares(episode.support)
    optimum = solve(hessian + strength * EYE, pull + strength * THETA)
    learner = mj.imaml(LINEAR, MSE, SGD, steps=200, proximal=strength, solver_steps=3)
    assert_exact(learner.adapt(THETA, episode.support, KEY).weights, optimum)
    assert_exact(meta_gradient(learner, THETA, episode), solve(EYE + hessian / strength, slope(episode.query, optimum)))

    hasty = mj.imaml(LINEAR, MSE, SGD, steps=200, proximal=strength, solver_steps=1)
    target = slope(episode.query, optimum)
    left = (EYE + hessian / strength) @ meta_gradient(hasty, THETA, episode) - target
    assert_exact(
        hasty.loss(THETA, episode, KEY)[1].metrics["solver_residual"], np.linalg.norm(left) / np.linalg.norm(target)
    )


def test_implicit_equals_unrolled_also_for_weights_that_do_not_adapt():
    model = mj.Model(lambda key, x: {"body": jnp.eye(3), "top": THETA}, lambda w, x: jnp.tanh(x @ w["body"]) @ w["top"])
    episode, implicit = linear_episode(), mj.gradients.implicit(1.0, solver_steps=6)
    ours, unrolled = (
        meta_gradient(mj.maml(model, MSE, SGD, 300, adapt="top", gradient=g), model.init(KEY, None), episode)
        for g in (implicit, mj.gradients.Gradient(proximal=1.0))
    )
    assert optax.tree.norm(ours["body"]) > 0.1
    assert_close(ours, unrolled, 1e-7, 1e-9)


@pytest.mark.parametrize(("outer_step", "weights"), [(0, [0.5, 0.5]), (5, [0.25, 0.75]), (99, [0.015, 0.985])])
def test_multi_step_loss(outer_step, weights):
    episode, learner = linear_episode(), mj.maml_plus_plus(LINEAR, MSE, RATE, steps=2, anneal_steps=10)
    params = {**learner.init(KEY, episode), "weights": THETA}
    grads, aux = jax.grad(learner.loss, has_aux=True)(params, episode, KEY, state={"step": outer_step})
    assert_exact(grads["weights"], weights[0] * exact(episode, 1, 1) + weights[1] * exact(episode, 2, 2))
    last_rate = -slope(episode.support, descend(episode, 1)) @ slope(episode.query, descend(episode, 2))
    assert_exact(grads["rule"][1], weights[1] * last_rate)
    assert aux.state["step"] == outer_step + 1


def test_stable_sgd_is_sgd_at_a_safe_rate_and_converges_at_any_other():
    episode = linear_episode()
    safe, reckless = (mj.maml(LINEAR, MSE, mj.rules.stable_sgd(rate), 200) for rate in (0.01, 50.0))
    assert_exact(safe.adapt(THETA, episode.support, KEY).weights, descend(episode, 200, rate=0.01))
    assert_close(reckless.adapt(THETA, episode.support, KEY).weights, solve(*least_squares(episode.support)))
