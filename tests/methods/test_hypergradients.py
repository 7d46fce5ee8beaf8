"""`InnerLoop.run`, differentiated with respect to what its objective reads. The problem is a ridge regression."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import solve

import metajax as mj
from metajax.core import inner_loop, nested_scan
from metajax.gradients import first_order, implicit, reptile, truncated, unrolled
from tests.helpers import KEY, LINEAR, assert_close, linear_episode, meta_gradient

RATE, START, TARGET = 0.1, np.array([0.5, -1.0, 2.0]), np.array([1.0, 0.0, -1.0])
pytestmark = pytest.mark.usefixtures("float64")


class Read(NamedTuple):
    """A hyperparameter, the weights of the examples, and the examples themselves."""

    decay: np.ndarray
    shares: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @property
    def hessian(self):
        return self.x.T @ (self.shares[:, None] * self.x) + self.decay * np.eye(3)

    @property
    def pull(self):
        return self.x.T @ (self.shares * self.y)

    def through_slope(self, weights, v):
        """vᵀ ∂∇L/∂(each field), at `weights`."""
        errors, along = self.x @ weights - self.y, self.x @ v
        of_x = self.shares[:, None] * (np.outer(errors, v) + np.outer(along, weights))
        return Read(v @ weights, errors * along, of_x, -self.shares * along)


def problem(seed=0):
    random = np.random.default_rng(seed)
    return Read(np.array(0.7), random.uniform(0.1, 0.5, 6), random.normal(size=(6, 3)), random.normal(size=6))


def outer(read, start, steps, gradient, inner=None):
    """The decay and the shares are closed over, and the data is the batch."""

    def objective(weights, batch, key):
        return (read.shares @ (batch.x @ weights - batch.y) ** 2 + read.decay * weights @ weights) / 2

    loop = mj.InnerLoop(objective, inner or optax.sgd(RATE), steps, gradient=gradient)
    return jnp.square(loop.run(start, mj.Batch(read.x, read.y), KEY).weights - TARGET).sum() / 2


def hypergradient(read, steps, gradient, argnums=(0, 1)):
    return jax.jit(jax.grad(partial(outer, steps=steps, gradient=gradient), argnums))(read, START)


def by_recursion(read, steps, exact, mixed):
    """The last `exact` steps pass their Hessian back, and the last `mixed` count for what the objective reads."""
    path = [START]
    for _ in range(steps):
        path.append(path[-1] - RATE * (read.hessian @ path[-1] - read.pull))
    v, total = path[-1] - TARGET, jax.tree.map(np.zeros_like, read)
    for back, weights in enumerate(path[-2::-1]):
        if back < mixed:
            total = jax.tree.map(np.add, total, read.through_slope(weights, -RATE * v))
        if back < exact:
            v = v - RATE * read.hessian @ v
    return total, v


def assert_exact(actual, expected):
    assert_close(actual, expected, 1e-8, 1e-10)


@given(st.integers(0, 80), st.integers(0, 90), st.sampled_from([False, True, "nested"]), st.integers(0, 100))
@settings(max_examples=10)
def test_unrolled_and_truncated_match_the_recursion(steps, k, checkpoint, seed):
    read = problem(seed)
    assert_exact(hypergradient(read, steps, unrolled(checkpoint)), by_recursion(read, steps, steps, steps))
    assert_exact(hypergradient(read, steps, truncated(k, checkpoint)), by_recursion(read, steps, k, max(k, 1)))


@pytest.mark.parametrize("steps", [1, 4])
def test_first_order_and_reptile_differentiate_the_last_step(steps):
    expected = by_recursion(problem(), steps, exact=0, mixed=1)
    assert_exact(hypergradient(problem(), steps, first_order()), expected)
    assert_exact(hypergradient(problem(), steps, reptile(), 0), expected[0])
    with pytest.raises(mj.InputError, match="outer_loss"):
        hypergradient(problem(), steps, reptile(), 1)


@pytest.mark.parametrize(("proximal", "damping"), [(0, 0), (0, 0.3), (2.0, 0), (2.0, 0.3)])
def test_implicit_matches_the_closed_form_and_damping_leaves_the_solution_alone(proximal, damping):
    read, gradient, eye = problem(), implicit(proximal, solver_steps=10, damping=damping), np.eye(3)
    solution = solve(read.hessian + proximal * eye, read.pull + proximal * START)
    v = solve(read.hessian + (proximal + damping) * eye, solution - TARGET)
    assert_exact(outer(read, START, 500, gradient), np.square(solution - TARGET).sum() / 2)
    assert_exact(hypergradient(read, 500, gradient), (read.through_slope(solution, -v), (proximal + damping) * v))


def test_implicit_works_forwards_under_vmap_and_after_lbfgs():
    reads = [problem(seed) for seed in range(2)]
    loss = partial(outer, start=START, steps=30, gradient=implicit(0, solver_steps=5), inner=optax.lbfgs())
    found = jax.jit(jax.vmap(jax.jacfwd(loss)))(jax.tree.map(lambda *leaves: np.stack(leaves), *reads))
    for i, read in enumerate(reads):
        assert_close(jax.tree.map(lambda a: a[i], found), by_recursion(read, 500, 500, 500)[0], 1e-5, 1e-7)  # noqa: B023


def test_outer_loss_gives_the_same_implicit_gradient_and_the_residual():
    read = problem()

    def loss(decay, solver_steps):
        def objective(weights, batch, key):
            return (read.shares @ (read.x @ weights - read.y) ** 2 + decay * weights @ weights) / 2

        loop = mj.InnerLoop(objective, optax.sgd(RATE), 500, gradient=implicit(0, solver_steps))
        return loop.outer_loss(lambda w: (jnp.square(w - TARGET).sum() / 2, {}), START, None, KEY)[:2]

    slope, metrics = jax.grad(loss, has_aux=True)(read.decay, 3)
    assert_exact(slope, by_recursion(read, 500, 500, 500)[0].decay)
    assert metrics["solver_residual"] < 1e-10 < 1e-2 < loss(read.decay, 1)[1]["solver_residual"]


@pytest.mark.parametrize("solver_steps", [20, 300])
def test_undamped_in_float32_with_a_flat_direction(solver_steps):
    """Adding a number to every bias of a softmax changes nothing, so the Hessian is singular."""
    x, y = np.random.default_rng(0).normal(size=(2, 30, 4)).astype("float32"), np.arange(30) % 3

    def slope(gradient):
        def loss(weights, x):
            return mj.losses.cross_entropy(x @ weights[0] + weights[1], y)

        def validation(decay):
            loop = mj.InnerLoop(
                lambda w, x, key: loss(w, x) + decay * jnp.sum(w[0] ** 2), optax.sgd(0.5), 300, gradient=gradient
            )
            return loss(loop.run((jnp.zeros((4, 3)), jnp.zeros(3)), x[0], KEY).weights, x[1])

        with jax.enable_x64(False):
            return jax.jit(jax.grad(validation))(0.1)

    assert_close(slope(implicit(0, solver_steps)), slope(unrolled()), rtol=1e-3)


def test_imaml_with_damping_alone_adapts_as_maml_does():
    episode, sgd = linear_episode(), optax.sgd(RATE)
    damped = mj.imaml(LINEAR, mj.losses.mse, sgd, steps=4, proximal=0, damping=3.0)
    end = mj.maml(LINEAR, mj.losses.mse, sgd, steps=4).adapt(START, episode.support, KEY).weights
    assert_exact(damped.adapt(START, episode.support, KEY).weights, end)
    hessian = jax.hessian(lambda w: mj.losses.mse(episode.support.x @ w, episode.support.y))(end)
    slope = jax.grad(lambda w: mj.losses.mse(episode.query.x @ w, episode.query.y))(end)
    assert_exact(meta_gradient(damped, START, episode), solve(np.eye(3) + hessian / 3, slope))


@pytest.mark.parametrize("gradient", ["unrolled", "implicit"])
def test_torchopt_agrees(gradient):
    torch, torchopt = map(pytest.importorskip, ("torch", "torchopt"))
    read = Read(*(torch.tensor(array, requires_grad=True) for array in problem()))

    def objective(weights, decay, shares, x, y):
        return (shares @ (x @ weights - y) ** 2 + decay * weights @ weights) / 2

    def descend(weights, *read, steps=500, optimizer=torchopt.sgd(RATE)):  # noqa: B008 (immutable)
        state = optimizer.init(weights)
        for _ in range(steps):
            updates, state = optimizer.update(torch.func.grad(objective)(weights, *read), state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        return weights

    if gradient == "unrolled":
        end = descend(torch.tensor(START), *read, steps=20, optimizer=torchopt.sgd(RATE, momentum=0.9))
        ours = jax.grad(outer)(problem(), START, 20, unrolled("nested"), optax.sgd(RATE, momentum=0.9))
    else:
        solver = torchopt.linear_solve.solve_cg(rtol=1e-12)
        rooted = torchopt.diff.implicit.custom_root(torch.func.grad(objective), (1, 2, 3, 4), solve=solver)
        end = rooted(lambda weights, decay, shares, x, y: descend(weights, decay, shares, x, y))(
            torch.tensor(START), *read
        )
        ours = hypergradient(problem(), 500, implicit(0, solver_steps=3), 0)
    theirs = torch.autograd.grad((end - torch.tensor(TARGET)).square().sum() / 2, read)
    assert_exact(ours, Read(*(each.numpy() for each in theirs)))


@pytest.mark.parametrize("forwards", [False, True])
def test_nesting_changes_no_record_or_derivative(forwards, monkeypatch):
    """With Adam, a learned rate, mini-batches, noise, a watcher, and a number of steps that fills no nest."""
    monkeypatch.setattr(inner_loop, "MOST_STORED_NUMBERS", 0 if forwards else math.inf)

    def loss(rate, x, checkpoint):
        def objective(weights, x, key):
            return jnp.cos(x @ weights + jax.random.normal(key)).mean()

        loop = mj.InnerLoop(objective, optax.adam(rate), 11, batch_size=2, gradient=unrolled(checkpoint))
        end = loop.run(START, x, KEY, watch=lambda weights, step: {"size": weights @ weights, "step": step})
        return end.weights.sum() + end.losses.sum() + end.watched["size"].sum(), end

    tasks = np.stack([problem(seed).x for seed in range(2)])
    nested, plain = (
        jax.jit(jax.vmap(jax.grad(partial(loss, checkpoint=each), (0, 1), has_aux=True), (None, 0)))(0.05, tasks)
        for each in ("nested", False)
    )
    assert_exact(nested, plain)


@given(st.integers(1, 10**6))
@settings(max_examples=200)
def test_a_nest_holds_every_step_and_few_more(count):
    sizes = nested_scan.level_sizes(count)
    assert count <= math.prod(sizes) <= 1.5 * count
    assert sum(sizes) <= 8 * (1 + math.log(count, 8))


@pytest.mark.parametrize("features", [3, 5_000])
def test_nested_memory_at_2000_steps_is_under_three_times_that_at_100(features):
    def memory(steps, checkpoint):
        def loss(decay, x):
            def objective(weights, x, key):
                return jnp.tanh(x @ weights).mean() + decay * weights @ weights

            loop = mj.InnerLoop(objective, optax.sgd(RATE), steps, gradient=unrolled(checkpoint))
            return loop.run(jnp.zeros(features), x, KEY).weights.sum()

        return (
            jax.jit(jax.grad(loss)).lower(0.1, jnp.ones((4, features))).compile().memory_analysis().temp_size_in_bytes
        )

    assert memory(2_000, "nested") < 3 * memory(100, "nested")
    assert memory(2_000, True) > 10 * memory(100, True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: implicit(-1.0), "proximal"),
        (lambda: implicit(0, damping=math.nan), "damping"),
        (lambda: truncated(3, "deep"), "nested"),
        (lambda: mj.InnerLoop(None, optax.sgd(RATE), 1, gradient=unrolled), "gradient="),
        (lambda: mj.InnerLoop(lambda w, batch, key: w**2, optax.sgd(RATE), 1).run(START, None, KEY), "one number"),
        (lambda: mj.imaml(LINEAR, proximal=0), "nothing is meta-learned"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(mj.InputError, match=message):
        mistake()
