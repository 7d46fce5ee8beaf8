"""Rollouts in the shipped environments, in a user's, and in gymnax's own."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.methods.reinforcement.actions import Categorical, Gaussian, actions_in
from metajax.methods.reinforcement.rollouts import roll_out
from tests.helpers import KEY, assert_close, assert_identical
from tests.reinforcement.corridor import CORRIDORS, TABLE, Corridor

SGD = optax.sgd(0.1)


@jax.jit
def homing(goal, key):
    def policy(_, x):
        return None, Gaussian(10 * (goal - x), jnp.full_like(x, -1.5))

    return roll_out(mj.data.navigation().environment, goal, policy, key, 3, 30)


@given(st.integers(0, 1_000))
def test_navigation_matches_a_plain_loop(seed):
    goal = mj.data.navigation().sample(key := jax.random.key(seed))
    rollouts = jax.device_get(homing(goal, key))
    for choices, rewards in zip(rollouts.choices.swapaxes(0, 1), rollouts.rewards.T, strict=True):
        away, expected = -np.asarray(goal), np.zeros(30)
        for t, choice in enumerate(choices):
            away = away + 0.1 * choice.clip(-1, 1)
            expected[t] = -np.hypot(*away)
            if abs(away).max() < 0.01:
                break
        assert_close(rewards, expected)
    assert abs(goal).max() <= 0.5
    assert not rollouts.running.all()


def test_arms_are_pulled_and_pay_at_their_chances():
    paying, pulling = jnp.array([0.1, 0.5, 0.9]), np.array([0.2, 0.3, 0.5])
    policy = lambda _, x: (None, Categorical(jnp.tile(np.log(pulling), (len(x), 1))))  # noqa: E731
    rollouts = jax.jit(lambda: roll_out(mj.data.bandits(3).environment, paying, policy, KEY, 20_000, 1))()
    arms = np.eye(3)[rollouts.choices[0]]
    assert_close((arms.mean(0), rollouts.rewards[0] @ arms / arms.sum(0)), (pulling, paying), atol=0.02)


def test_bounded_actions_are_scaled_and_unbounded_ones_are_not():
    largest = np.finfo(np.float32).max
    space = mj.data.Box(np.array([[2, 2, -np.inf, 0, -largest]]), np.array([[6, 6, np.inf, np.inf, largest]]), (1, 5))
    assert_close(actions_in(space).action(jnp.array([0.5, -3, 7, -1, 7])), np.array([[5, 2, 7, 0, 7]]))


def test_a_trial_restarts_each_episode_that_ends_or_runs_out_of_time():
    learner, rewards = mj.rl2(CORRIDORS, episodes=3, cell=nn.LSTMCell(2), trials=40), jnp.ones((2, 2))
    seen = jax.device_get(jax.jit(lambda: learner.behave(learner.init(KEY, rewards), rewards, KEY))())
    lengths = (seen.stages[..., None] == np.arange(3)).sum(0)
    assert set(lengths.ravel()) == {2, 3}
    assert_identical(seen.rewards, (seen.stages >= 0).astype(float))
    assert_close(seen.returns(3), lengths.mean(0))
    firsts = (np.diff(seen.stages, axis=0, prepend=-1) == 1) & (seen.stages >= 0)
    assert not seen.observations[firsts].any()


def test_what_an_environment_does_after_its_end_is_ignored():
    class Careless(Corridor):
        def step(self, key, room, action, rewards):
            return jnp.full(1, jnp.nan), room + 1, jnp.where(room, jnp.nan, action), True, {}

        def reset(self, key, rewards):
            return jnp.ones(1), jnp.int32(0)

    tasks = dataclasses.replace(CORRIDORS, environment=Careless())
    learner = mj.maml_rl(tasks, mj.models.MLP(2, ()), mj.rules.learned_rates(0.1))
    grads, aux = jax.jit(lambda: jax.grad(learner.loss, has_aux=True)(learner.init(KEY, None), None, KEY))()
    assert all(0 < optax.tree.norm(grads[part]) < np.inf for part in ("weights", "rule"))
    assert 0 < aux.metrics["return"] < 1


def test_maml_learns_gymnaxs_cart_pole_at_many_lengths():
    environment, usual = pytest.importorskip("gymnax").make("CartPole-v1")

    def draw(key):
        length = jax.random.uniform(key, minval=0.3, maxval=1.0)
        return usual.replace(length=length, polemass_length=usual.masspole * length)

    tasks = mj.data.Environments(environment, draw, horizon=60)
    policy = mj.models.MLP(2, (), head_init=jax.nn.initializers.zeros)
    learner = mj.maml_rl(tasks, policy, optax.sgd(0.01), trajectories=8)
    run = mj.train(learner, tasks, mj.trpo(0.02), 20, 4, log_every=1, devices=1)
    assert run.history[0]["return"] < 35
    assert 50 < mj.evaluate(learner, run.params, tasks, 20, devices=1).mean <= 60


def test_rl2_runs_in_gymnaxs_point_robot_and_stops_at_its_time_limit():
    environment, usual = pytest.importorskip("gymnax").make("PointRobot-misc")
    usual = usual.replace(dense_reward=True, max_steps_in_episode=4)
    tasks = mj.data.Environments(environment, lambda key: usual.replace(max_force=jax.random.uniform(key)), horizon=6)
    learner, task = mj.rl2(tasks, 2, nn.GRUCell(2), trials=3), tasks.sample(KEY)
    seen = jax.jit(lambda task: learner.behave(learner.init(KEY, task), task, KEY))(task)
    assert seen.stages.T.tolist() == [[0] * 4 + [1] * 4 + [-1] * 4] * 3
    assert (seen.rewards[:8] < 0).all()


def with_changes(**methods):
    return dataclasses.replace(CORRIDORS, environment=type("Changed", (Corridor,), methods)())


def traced(tasks=CORRIDORS, model=TABLE, **options):
    learner, task = mj.maml_rl(tasks, model, SGD, **options), jnp.ones((2, 2))
    jax.eval_shape(lambda: learner.loss(learner.init(KEY, task), task, KEY))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (partial(with_changes, step=lambda self, action: None), r"pure step\(key, state, action, params\)"),
        (lambda: traced(with_changes(step=lambda self, *arguments: (0, 0, 0))), "not 3 values"),
        (lambda: traced(with_changes(step=lambda self, *_: (0, 0, jnp.ones(2), False, {}))), "single numbers"),
        (lambda: traced(with_changes(action_space=lambda self, params: {})), "Discrete"),
        (lambda: mj.data.Environments(Corridor(), jnp.ones(2), 3), "draw is a function"),
        (lambda: mj.data.Environments(Corridor(), jax.random.normal, 0), "horizon"),
        (partial(traced, Corridor()), "Environments"),
        (partial(traced, model=mj.models.MLP(3)), "with 2 outputs"),
        (partial(traced, model=mj.models.MLP(2, batch_norm=True)), "batch norm"),
        (partial(traced, discount=1.5), "discount"),
        (partial(traced, steps=2, test_steps=1), "test_steps"),
        (partial(mj.rl2, CORRIDORS, 2, mj.models.MLP()), "recurrent cell"),
        (partial(mj.trpo, 0.0), "above 0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(mj.InputError, match=message):
        mistake()
