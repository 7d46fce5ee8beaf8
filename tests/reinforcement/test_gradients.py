"""Policy gradients and meta-gradients, against those found by enumerating every episode."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import metajax as mj
from metajax.methods.reinforcement.actions import Categorical
from metajax.methods.reinforcement.maml_rl import Samples
from metajax.methods.reinforcement.policy_gradient import Experience, expected_return, with_advantages
from metajax.methods.reinforcement.rollouts import Rollouts
from tests.helpers import KEY, assert_close, distance
from tests.reinforcement.corridor import CORRIDORS, PLANS, REWARDS, ROOMS, RUNNING, TABLE, chances, exact_return

RATE, LOGITS = 0.5, np.array([[0.4, -0.3], [0.2, -0.1]])


@pytest.fixture(autouse=True, scope="module")
def in_float64():
    with jax.enable_x64():
        yield


def following(plans, logits):
    """The rollouts in which the policy happened to choose these plans."""
    rooms, choices, running = (jnp.asarray(a)[plans].T for a in (ROOMS, PLANS, RUNNING))
    rewards = jnp.asarray(REWARDS)[rooms, choices] * running
    return Rollouts(rooms, Categorical(jnp.asarray(logits)[rooms]), choices, rewards, running)


def adapted(logits):
    return logits + RATE * jax.grad(exact_return)(logits)


def exact_meta_gradient(steps):
    def loss(logits):
        for _ in range(steps):
            logits = adapted(logits)
        return -exact_return(logits)

    return jax.jit(jax.grad(loss))(LOGITS)


@jax.jit
def expected_derivatives(logits, discount):
    """Of the estimate from two episodes, each the other's baseline, over every such pair."""

    def estimate(moved, pair):
        rollouts = following(pair, logits)
        experience = with_advantages(rollouts, discount, rollouts.observations[..., None].astype(float))
        return expected_return(Categorical(moved[rollouts.observations]), experience, trace_decay=1.0)

    def mean(moved):
        pairs = np.array(list(itertools.product(range(len(PLANS)), repeat=2)))
        return chances(logits)[pairs].prod(1) @ jax.vmap(estimate, (None, 0))(moved, pairs)

    return [[of(f)(logits) for of in (jax.grad, jax.hessian)] for f in (mean, lambda w: exact_return(w, discount))]


@given(st.lists(st.floats(-2, 2), min_size=4, max_size=4), st.floats(0.1, 1))
def test_first_and_second_derivatives_are_unbiased(logits, discount):
    assert_close(*expected_derivatives(np.reshape(logits, (2, 2)), discount), 1e-8, 1e-10)


@pytest.mark.parametrize(("steps", "trace_decay"), [(1, 1.0), (2, 1.0), (1, 0.0)])
def test_on_every_episode_at_once_the_meta_gradient_is_the_exact_one(steps, trace_decay):
    @jax.jit
    def every_episode(logits):
        rollouts = following(np.arange(len(PLANS)), logits)
        to_go = rollouts.rewards[::-1].cumsum(0)[::-1]
        return Experience(rollouts, to_go * chances(logits) * len(PLANS)), adapted(logits)

    logits, experiences = LOGITS, []
    for _ in range(steps + 1):
        experience, logits = every_episode(logits)
        experiences.append(experience)
    replay = mj.maml_rl(CORRIDORS, TABLE, optax.sgd(RATE), steps, trace_decay=trace_decay).surrogate.replay
    samples = Samples(experiences[:-1], experiences[-1])
    found = jax.jit(jax.grad(lambda w: replay({"weights": {"model": w}, "rule": {}}, samples)[0]))(LOGITS)
    error = distance(found, exact_meta_gradient(steps))
    assert error < 1e-10 if trace_decay else error > 0.1


def assert_mean_gradient(learner, params, task, expected, draws, tolerance):
    """Within five standard errors, which are themselves within the tolerance."""

    def gradient(key):
        return ravel_pytree(jax.grad(learner.loss, has_aux=True)(params, task, key)[0])[0]

    found, expected = np.asarray(jax.jit(jax.vmap(gradient))(jax.random.split(KEY, draws))), ravel_pytree(expected)[0]
    margin = 5 * found.std(0) / draws**0.5 + 1e-6
    assert np.linalg.norm(margin) < tolerance * np.linalg.norm(expected)
    assert (abs(found.mean(0) - expected) < margin).all()


def test_the_sampled_meta_gradient_of_maml_is_the_exact_one():
    learner = mj.maml_rl(CORRIDORS, TABLE, optax.sgd(RATE), trajectories=500)
    params = {"weights": {"model": jnp.asarray(LOGITS)}, "rule": {}}
    assert_mean_gradient(learner, params, jnp.asarray(REWARDS), exact_meta_gradient(1), draws=400, tolerance=0.05)


def test_the_sampled_gradient_of_rl2_is_the_exact_one():
    cell, paying = nn.GRUCell(3), jnp.array([0.2, 0.7])
    learner = mj.rl2(mj.data.bandits(2), episodes=2, cell=cell, trials=100)
    params = jax.jit(lambda: optax.tree.random_like(KEY, learner.init(KEY, paying)))()

    def loss(params):
        def policy(memory, *percept):
            memory, features = cell.apply(params["cell"], memory, jnp.array([1.0, *percept]))
            return memory, jax.nn.softmax(features @ params["head"]["kernel"] + params["head"]["bias"])

        memory, first = policy(jnp.zeros(3), 0, 0, 0, 0)
        total = first @ paying
        for arm, reward in itertools.product(range(2), repeat=2):
            chance = first[arm] * (paying[arm] if reward else 1 - paying[arm])
            total += chance * policy(memory, 1 - arm, arm, reward, 1)[1] @ paying
        return -total

    assert_mean_gradient(learner, params, paying, jax.jit(jax.grad(loss))(params), draws=2_000, tolerance=0.1)


def test_generalised_advantages_run_from_one_steps_error_to_the_whole_return():
    rollouts, discount = following(np.arange(len(PLANS)), LOGITS), 0.9
    whole, errors, between = (
        np.asarray(jax.jit(with_advantages)(rollouts, discount, None, decay).advantages) for decay in (1.0, 0.0, 0.5)
    )
    assert_close(errors, whole - np.pad(whole[1:], [(0, 1), (0, 0)]))
    assert_close(between[0], errors[0] + errors[1] / 2 + errors[2] / 4)
    assert not between[~RUNNING.T].any()
