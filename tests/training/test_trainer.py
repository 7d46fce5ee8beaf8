"""The pure trainer, callbacks, and optimizers that need the loss function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import (
    KEY,
    LINEAR,
    assert_close,
    least_squares,
    linear_episode,
    meta_gradient,
    random_episode,
    smooth_net,
)
from tests.training.test_train import count, counter

MSE, WAVES = mj.losses.mse, mj.data.sinusoids()
SEARCHES = {
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)),
    "sam": optax.contrib.sam(optax.sgd(0.2), optax.sgd(1e-4), opaque_mode=True),
}


def test_a_loop_over_init_and_step_is_train_and_maps_over_seeds():
    learner, optimizer = mj.maml(mj.models.MLP(), MSE, optax.sgd(0.01), learn="head"), optax.adam(0.01)
    trainer, keys = mj.trainer(learner, WAVES, optimizer, 3), jax.random.split(KEY)

    def run(key):
        def step(progress, _):
            progress, info = trainer.step(progress)
            return progress, info.metrics["loss"]

        end, losses = jax.lax.scan(step, trainer.init(key), length=4)
        return end.params, losses.mean()

    both = jax.jit(jax.vmap(run))(keys)
    for seed, key in enumerate(keys):
        alone = mj.train(learner, WAVES, optimizer, 4, 3, key)
        assert_close(jax.tree.map(lambda a, seed=seed: a[seed], both), (alone.params, alone.history[-1]["loss"]))


def test_a_callback_gets_every_line_and_early_stopping_keeps_the_best(tmp_path):
    logged = []
    callbacks = [
        mj.callbacks.log_to(lambda metrics, step: logged.append({"step": step, **metrics}) or True),
        mj.callbacks.early_stopping(2),
    ]
    run = count(
        tmp_path, 99, counter(peak=6), validation=WAVES, validate_every=3, validation_episodes=2, callbacks=callbacks
    )
    assert (run.step, run.best_step, run.params) == (12, 6, 6)
    assert logged == run.history
    with pytest.raises(mj.InputError, match="validation="):
        count(None, 9, callbacks=callbacks)


def test_early_stopping_ends_a_plateau():
    flat = counter()._replace(predict=lambda params, x: x)
    assert (
        count(
            None,
            99,
            flat,
            validation=WAVES,
            validate_every=2,
            validation_episodes=2,
            callbacks=[mj.callbacks.early_stopping(3)],
        ).step
        == 8
    )


def test_a_callback_that_fails_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        count(tmp_path, 9, callbacks=[lambda event: 1 / (4 - event.step)])
    assert count(tmp_path, 0).step == 4


def test_whole_numbers_are_logged_and_the_logs_own_columns_are_kept():
    def reporting(name):
        return counter()._replace(loss=lambda params, episode, key: (-params, mj.Aux({name: jnp.int32(3)})))

    assert count(None, 2, reporting("length")).history[0]["length"] == 3
    with pytest.raises(mj.InputError, match="column 'step'"):
        count(None, 2, reporting("step"))


@pytest.mark.parametrize("name", SEARCHES)
def test_an_optimizer_that_needs_the_loss_function_solves_least_squares_inside_and_outside(name):
    episode, start = linear_episode(), jnp.ones(3)
    inside = mj.maml(LINEAR, MSE, SEARCHES[name], steps=200).adapt(start, episode.support, KEY).weights
    outside = mj.train(mj.maml(LINEAR, MSE, steps=0), [episode], SEARCHES[name], 100, 2, params=start).params
    assert_close((inside, outside), tuple(np.linalg.solve(*least_squares(batch)) for batch in episode[:2]), atol=2e-3)


def test_the_meta_gradient_through_lbfgs_holds_its_step_sizes_constant(float64):
    episode, start = linear_episode(), jnp.ones(3)
    fixed = optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))  # the search accepts a whole step here
    searched, expected = (
        meta_gradient(mj.maml(LINEAR, MSE, inner, 2), start, episode) for inner in (optax.lbfgs(), fixed)
    )
    assert np.isfinite(expected).all()
    assert_close(searched, expected)


def test_lbfgs_minimises_the_proximal_objective():
    episode, start = linear_episode(), jnp.ones(3)
    hessian, pull = least_squares(episode.support)
    learner = mj.imaml(LINEAR, MSE, optax.lbfgs(), steps=20, proximal=2.0)
    assert_close(
        learner.adapt(start, episode.support, KEY).weights,
        np.linalg.solve(hessian + 2 * np.eye(3), pull + 2),
        atol=1e-3,
    )


def test_an_implicit_inner_loop_has_the_true_hypergradient(float64):
    """The minimum of decay·w²/2 − w + (w − start)², at w = (1 + 2·start) / (decay + 2)."""

    def end(decay, start, gradient):
        loop = mj.InnerLoop(lambda w, batch, key: decay * w**2 / 2 - w, optax.sgd(0.1), 200, gradient=gradient)
        return loop.run(start, None, KEY).weights

    assert_close(jax.grad(end, (0, 1))(3.0, 2.0, mj.gradients.implicit(2.0)), (-5 / 25, 2 / 5))
    with pytest.raises(mj.InputError, match="outer_loss"):
        jax.grad(end, 1)(3.0, 2.0, mj.gradients.reptile())


def test_mini_batches_of_any_tree():
    loop = mj.InnerLoop(lambda w, batch, key: -w * batch["value"].sum(), optax.sgd(1.0), steps=3, batch_size=2)
    assert loop.run(0.0, {"value": 2.0 ** jnp.arange(6)}, KEY).weights == 63


@pytest.mark.parametrize("method", [mj.maml, mj.protonet])
def test_adapting_without_the_trained_statistics_is_refused(method):
    learner, episode = method(smooth_net(batch_norm=True), norm="running"), random_episode()
    with pytest.raises(mj.InputError, match=r"state=run\.state"):
        learner.adapt(learner.init(KEY, episode), episode.support, KEY)


def test_a_missing_ability_is_named():
    with pytest.raises(mj.InputError, match="needs a learner with loss"):
        mj.train(mj.Learner(init=lambda key, episode: 0.0), WAVES, optax.sgd(1.0), 1)
    with pytest.raises(mj.InputError, match="adapt and predict"):
        mj.evaluate(counter()._replace(adapt=None, predict=None), 0.0, WAVES)
