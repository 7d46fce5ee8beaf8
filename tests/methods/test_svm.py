"""The SVM head against liblinear, SciPy's SLSQP and the optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.svm import LinearSVC

import metajax as mj
from metajax.methods.metric import svm
from tests.helpers import KEY, assert_close, random_episode

solve = jax.jit(svm.dual_solution)


def logits(z, y, queries, **settings):
    learner, support = mj.svm(mj.PIXELS, scale=1.0, **settings), mj.Batch(z, y, ways=3)
    params = learner.init(KEY, mj.Episode(support, support))
    return learner.predict(learner.adapt(params, support, KEY), queries)


def by_slsqp(z, y, queries, cost):
    gram, labels = z @ z.T + np.eye(len(z)), np.eye(3)[y].ravel()
    hessian, sums = np.kron(gram, np.eye(3)), np.kron(np.eye(len(z)), np.ones(3))
    found = minimize(
        lambda a: (a @ hessian @ a / 2 - labels @ a, hessian @ a - labels),
        np.zeros(labels.size),
        jac=True,
        method="SLSQP",
        bounds=[(None, cost * label) for label in labels],
        constraints={"type": "eq", "fun": lambda a: sums @ a, "jac": lambda a: sums},
        options={"ftol": 1e-16, "maxiter": 500},
    )
    return queries @ z.T @ found.x.reshape(-1, 3)


@pytest.mark.parametrize("cost", [0.1, 3.0])
def test_without_damping_it_is_liblinears_machine(cost, float64):
    (z, y, _), (queries, *_), _ = random_episode((4,), shots=5)
    reference = LinearSVC(multi_class="crammer_singer", C=cost, fit_intercept=False, tol=1e-10, random_state=0)
    expected = reference.fit(z, y).decision_function(queries)
    assert_close(jax.jit(lambda: logits(z, y, queries, cost=cost, damping=1e-8))(), expected, atol=1e-5)


def test_the_solution_and_its_derivative_are_slsqps(float64):
    (z, y, _), (queries, *_), _ = jax.device_get(random_episode((6,), shots=4))
    a = solve(z @ z.T + np.eye(12), np.eye(3)[y], 0.2)[np.arange(12), y]
    assert (a > 0.2 - 1e-9).any() and ((a > 0.01) & (a < 0.19)).any()  # some are at the bound, and some inside

    random = np.random.default_rng(1)
    weights = random.normal(size=(len(queries), 3))
    value, gradient = jax.jit(jax.value_and_grad(lambda z: jnp.vdot(weights, logits(z, y, queries, cost=0.2))))(z)
    assert_close(value, np.vdot(weights, by_slsqp(z, y, queries, 0.2)), 1e-6, 0)
    for way in random.normal(size=(3, *z.shape)):
        ahead, behind = (by_slsqp(z + step * way, y, queries, 0.2) for step in (1e-3, -1e-3))  # far above its error
        assert_close(np.vdot(gradient, way), np.vdot(weights, ahead - behind) / 2e-3, 1e-3, 0)


@given(st.integers(0, 1_000), st.sampled_from([0.01, 1, 10]), st.sampled_from([0.01, 0.1, 10]), st.booleans())
def test_float32_meets_the_optimality_conditions(seed, length, cost, soft):
    """With copies, padding, an absent class, and more examples than dimensions."""
    random = np.random.default_rng(seed)
    z = length * np.maximum(random.normal(size=(18, 8)) + 1, 0)[random.integers(18, size=20)]
    labels = random.dirichlet(np.ones(4), 20) if soft else np.eye(4)[np.arange(20) % 4]
    labels, gram = np.pad(labels, [(0, 2), (0, 1)]), np.pad(z @ z.T, (0, 2)) + np.eye(22)
    a = np.asarray(solve(gram, labels, cost), float)
    assert not a[20:].any() and not a[:, 4].any()

    slack, gain = (cost * labels - a)[:20, :4], (labels - gram @ a)[:20, :4]
    tolerance = 1e-3 * np.abs(a).max()
    assert slack.min() > -tolerance and np.abs(a.sum(1)).max() < tolerance
    # No row can improve by moving weight to an entry that is below its bound.
    assert (np.where(slack > tolerance, gain, -np.inf).max(1) - gain.min(1)).max() < 1e-2


def test_a_solver_that_stops_short_gives_no_answer(monkeypatch):
    monkeypatch.setattr(svm, "MOST_STEPS", 2)
    assert np.isnan(jax.jit(lambda: svm.dual_solution(jnp.eye(3), jnp.eye(3), 0.1))()).all()


@pytest.mark.parametrize("setting", [{"cost": 0}, {"damping": -1}, {"scale": np.nan}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(mj.InputError, match="above 0"):
        mj.svm(mj.PIXELS, **setting)
