import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.methods.optimizers import Problem, as_optimizer, loss_curve, problems
from metajax.methods.optimizers.lstm_rules import log_and_sign
from tests.helpers import (
    KEY,
    assert_close,
    assert_identical,
    assert_matches_finite_differences,
    distance,
    random_episode,
    smooth_net,
    stack,
)

RULES = {
    "lstm": mj.optimizers.lstm(hidden=4, groups=["*bias"]),
    "gated": mj.optimizers.gated_lstm(hidden=4),
    "mlp": mj.optimizers.mlp(hidden=8, scale=0.03),
}
# θ ← θ − rate·∇f on f = θ², from 1: the loss after t steps is (1 − 2·rate)²ᵗ.
RATE = mj.Rule(lambda *_: (), lambda rate, state, w, g, loss: (w - rate * g, state), lambda *_: jnp.array(0.1))
PARABOLA = Problem(lambda key: (jnp.ones(()), None), lambda w, data, key: w**2)


def random_params(rule):
    return optax.tree.scale(0.5, optax.tree.random_like(KEY, rule.init(KEY, None)))


def test_log_and_sign():
    expected = [[np.log(3) / 10, -0.5, -1, -1], [1, -1, 0.5, 0]]
    assert_close(log_and_sign(jnp.array([3, -np.exp(-5), 0.5 * np.exp(-10), 0]), 10), np.array(expected))


def test_the_lstm_is_coordinatewise_with_one_network_for_each_group():
    optimizer = as_optimizer(RULES["lstm"], random_params(RULES["lstm"]))

    def two_updates(grads):
        first, state = optimizer.update(grads, optimizer.init(grads))
        return first, optimizer.update(grads, state)[0]

    grads = jax.random.normal(KEY, (5, 4))
    first, second = two_updates({"kernel": grads, "bias": grads[0], "other": grads[0]})
    assert_close(two_updates(grads[-1, -1])[1], second["kernel"][-1, -1])
    assert_close(second["other"], second["kernel"][0])
    assert min(distance(second["bias"], second["other"]), distance(first, second)) > 1e-3


def test_an_untrained_gated_lstm_is_nearly_sgd():
    rule = mj.optimizers.gated_lstm(rate=0.1)
    assert_close(
        loss_curve(PARABOLA, rule, 2, KEY, rule.init(KEY, None)), (1 / (1 + np.exp(-5)) - 0.2) ** np.array([0, 2, 4])
    )


@pytest.mark.parametrize("name", RULES)
def test_a_saved_optimizer_chains_and_fits_another_model(name, tmp_path):
    rule, params = RULES[name], random_params(RULES[name])
    mj.save_optimizer(tmp_path / "optimizer", rule, params)
    loaded = optax.chain(optax.clip(1e6), mj.load_optimizer(tmp_path / "optimizer"))
    problem = problems.supervised(smooth_net(), random_episode().support, batch_size=4)
    assert_close(loss_curve(problem, loaded, 4, KEY), loss_curve(problem, rule, 4, KEY, params))


def test_what_an_optimizer_lacks_is_named(tmp_path):
    optimizer, w = as_optimizer(RULES["gated"], random_params(RULES["gated"])), jnp.ones(2)
    with pytest.raises(mj.InputError, match="reads the weights"):
        optimizer.update(w, optimizer.init(w))
    with pytest.raises(mj.InputError, match="value=loss"):
        optimizer.update(w, optimizer.init(w), w)
    with pytest.raises(mj.InputError, match="does not fit"):
        mj.save_optimizer(tmp_path / "optimizer", RULES["mlp"], random_params(RULES["lstm"]))
    with pytest.raises(mj.InputError, match="missing"):
        mj.load_optimizer(tmp_path / "optimizer")


@pytest.mark.parametrize("name", RULES)
def test_as_an_inner_rule_the_gradient_is_exact(name, float64):
    learner = mj.maml(smooth_net(), inner=RULES[name], steps=2)
    shaken = learner._replace(
        init=lambda key, episode: optax.tree.scale(0.3, optax.tree.random_like(key, learner.init(key, episode)))
    )
    assert_matches_finite_differences(shaken, random_episode())


def truncations(learner, count, key=KEY):
    """The loss and gradient of successive outer steps at the same parameters."""

    def step(carry, key):
        (loss, aux), gradient = jax.value_and_grad(learner.loss, has_aux=True)(0.1, PARABOLA.sample(key), key, carry)
        return aux.carry, (loss, gradient)

    carry = {**learner.init_carry(0.1, PARABOLA.sample(key), key), "step": jnp.int32(0)}
    return jax.lax.scan(step, carry, jax.random.split(key, count))[1]


def test_state_carries_over_truncations_and_restarts_at_the_horizon():
    losses, gradients = truncations(mj.learn_to_optimize(RATE, PARABOLA, horizon=4, unroll=2), 3)
    assert_close(losses, (0.8**2 + 0.8**4) / 2 * np.array([1, 0.8**4, 1]))
    # With ∇f constant, dθ₁/d rate = −2 and dθ₂/d rate = −2·(1 + 0.8).
    assert_close(gradients[0], (2 * 0.8 * -2 + 2 * 0.64 * -3.6) / 2)


def test_persistent_evolution_is_unbiased_where_truncation_is_not():
    steps = np.arange(1, 7).reshape(3, 2)
    true = (-4 * steps * 0.8 ** (2 * steps - 1)).mean(1)[[0, 1, 2, 0]]
    learner = mj.learn_to_optimize(RATE, PARABOLA, 6, 2, mj.gradients.evolution(0.002))
    _, estimates = jax.vmap(lambda key: truncations(learner, 4, key))(jax.random.split(KEY, 40_000))
    assert_close(estimates.mean(0), true, rtol=0.04)
    truncated = truncations(mj.learn_to_optimize(RATE, PARABOLA, 6, 2, mj.gradients.unrolled()), 3)[1]
    assert_close(truncated[0], true[0])
    assert abs(truncated[2]) < 0.5 * abs(true[2])


@pytest.mark.parametrize(
    ("name", "gradient"), [("lstm", mj.gradients.first_order()), ("mlp", mj.gradients.evolution(0.02))]
)
def test_learns_to_optimize(name, gradient):
    problem = problems.quadratics(3)
    learner = mj.learn_to_optimize(RULES[name], problem, 10, 5, gradient)
    run = mj.train(learner, problem, optax.adam(0.02), 300, 16, devices=1)
    assert mj.evaluate(learner, run.params, problem, 100, devices=1).mean < 0.3  # it starts at 1


def test_devices_agree():
    problem, keys = problems.quadratics(3), jax.random.split(KEY, 5)
    learner, params = mj.learn_to_optimize(RULES["lstm"], problem, 10, 5), random_params(RULES["lstm"])
    tasks = stack([problem.sample(key) for key in keys])
    carry = jax.vmap(learner.init_carry, (None, 0, 0))(params, tasks, keys)
    one, many = (mj.meta_grad(learner, devices=devices)(params, tasks, KEY, carry=carry) for devices in (1, None))
    assert_close(one, many, atol=1e-4)
    assert_identical(one[1].carry["step"], carry["step"] + 5)


def test_emphasis_weighs_each_loss_by_its_place_in_the_horizon():
    losses, _ = truncations(mj.learn_to_optimize(RATE, PARABOLA, horizon=4, unroll=2, emphasis=1.0), 2)
    steps = np.array([[1, 2], [3, 4]])
    assert_close(losses, (steps / 4 * 0.64**steps).mean(1))


def test_a_symmetric_lstm_is_odd_in_the_gradient():
    rule = mj.optimizers.lstm(hidden=4, symmetric=True)
    optimizer, grads = as_optimizer(rule, random_params(rule)), jnp.array([0.3, -0.3, 0])
    updates, _ = optimizer.update(grads, optimizer.update(grads, optimizer.init(grads))[1])
    assert abs(updates[0]) > 1e-4
    assert_close(updates[1:], jnp.array([-updates[0], 0]), atol=1e-7)
