"""The trust region, against closed forms and dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import metajax as mj
from metajax.methods.reinforcement.actions import Categorical, Gaussian
from tests.helpers import KEY, assert_close, assert_identical
from tests.reinforcement.corridor import CORRIDORS, TABLE

BOUND, DAMPING = 0.02, 0.01
FOUR_NUMBERS = st.lists(st.floats(-1, 1), min_size=4, max_size=4).map(np.array)


@given(FOUR_NUMBERS)
def test_distributions_match_scipy(numbers):
    ours = [Gaussian(numbers[i : i + 1], numbers[i + 1 : i + 2]) for i in (0, 2)]
    p, q = (stats.norm(numbers[i], np.exp(numbers[i + 1])) for i in (0, 2))
    assert_close(ours[0].log_probability(np.array([0.3])), p.logpdf(0.3))
    x = np.linspace(-30, 30, 2_001)
    assert_close(ours[0].divergence(ours[1]), integrate.trapezoid(p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), x))
    p, q = special.softmax(numbers), special.softmax(-numbers)
    assert_close(Categorical(numbers).divergence(Categorical(-numbers)), stats.entropy(p, q))


@jax.jit
def step_on_a_quadratic(gradient, fisher, bend):
    """The loss is g·x + bend·‖x‖², and the divergence is ½xᵀFx."""
    optimizer, start = mj.trpo(BOUND, damping=DAMPING), jnp.zeros(4)
    return optimizer.update(
        gradient,
        optimizer.init(start),
        start,
        value=0.0,
        surrogate_fn=lambda x: (gradient @ x + bend * x @ x, x @ fisher @ x / 2),
        curvature_fn=lambda v: fisher @ v,
    )


@given(st.integers(0, 1_000), st.sampled_from([0.0, 100.0]))
def test_the_step_is_the_natural_gradient_shortened_until_the_loss_falls(seed, bend):
    gradient, *rows = np.random.default_rng(seed).normal(size=(9, 4))
    fisher = np.cov(rows, rowvar=False)
    natural = np.linalg.solve(fisher + DAMPING * np.eye(4), gradient)
    full = -np.sqrt(2 * BOUND / (gradient @ natural)) * natural
    share = next((s for s in 0.8 ** np.arange(15) if gradient @ full + s * bend * full @ full < 0), 0)
    update, state = step_on_a_quadratic(gradient, fisher, bend)
    assert_close((update, state.share), (share * full, share), 1e-3)
    assert state.divergence <= BOUND


@pytest.mark.parametrize(("gradient", "bend"), [(0.0, 0.0), (1.0, 1e9), (1.0, np.nan)])
def test_no_step_is_taken_if_none_helps(gradient, bend):
    update, state = step_on_a_quadratic(np.full(4, gradient), np.eye(4), bend)
    assert_identical((update, state.share), (np.zeros(4), 0))


def test_the_trainers_step_matches_dense_algebra_however_tasks_are_spread(float64):
    learner = mj.maml_rl(CORRIDORS, TABLE, optax.sgd(0.5), trajectories=8)
    trainer = mj.trainer(learner, CORRIDORS, mj.trpo(BOUND, damping=DAMPING), 5, devices=2, micro_batch=2)
    progress = jax.jit(trainer.init)(KEY)
    start = progress.params["weights"]["model"].ravel()

    @jax.jit
    def by_hand(progress):
        samples = trainer.objective(progress)[1](progress.learned)[1].samples

        def of_task(logits, samples):
            loss, outputs = learner.surrogate.replay({"weights": {"model": logits.reshape(2, 2)}, "rule": {}}, samples)
            return jnp.stack([loss, learner.surrogate.divergence(outputs, samples)])

        def means(logits):
            return jax.vmap(of_task, (None, 0))(logits, samples).mean(0)

        return means(start)[1], jax.jacfwd(means)(start)[0], jax.jacfwd(jax.jacfwd(means))(start)[1]

    divergence, gradient, fisher = by_hand(progress)
    assert abs(divergence) < 1e-12  # replaying adapts to the very policy that acted
    natural = np.linalg.solve(fisher + DAMPING * np.eye(4), gradient)
    new, _ = jax.jit(trainer.step)(progress)
    expected = start - new.opt_state.share * np.sqrt(2 * BOUND / (gradient @ natural)) * natural
    assert_close(new.params["weights"]["model"].ravel(), expected, 1e-6, 1e-8)
    assert BOUND / 2 < new.opt_state.divergence <= BOUND


def test_a_learner_without_a_surrogate_is_refused():
    learner = mj.Learner(init=lambda key, task: jnp.ones(()), loss=lambda w, task, key: (w**2, mj.Aux({})))
    with pytest.raises(mj.InputError, match="has a surrogate"):
        mj.train(learner, CORRIDORS, mj.trpo(), 1, 1)
    with pytest.raises(mj.InputError, match="samples"):
        mj.train(learner._replace(surrogate=mj.Surrogate(None, None)), CORRIDORS, mj.trpo(), 1, 1)
