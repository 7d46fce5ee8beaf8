"""Both methods learn, from Python and as commands."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metajax as mj
from metajax.data.environments.catalogue import ENVIRONMENTS
from tests.helpers import KEY, assert_identical, metajax
from tests.reinforcement.corridor import CORRIDORS


@pytest.fixture(scope="module")
def navigator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "navigator"
    small = {"width": 16, "tasks_per_step": 4, "trajectories": 10, "test_trajectories": 10, "validation_episodes": 4}
    return folder, mj.recipes.train(folder, "maml-trpo", "navigation", steps=30, test_steps=1, **small)


def test_maml_learns_to_adapt_and_its_folder_reopens(navigator):
    folder, run = navigator
    trained = mj.recipes.open_run(folder)
    assert_identical(trained.params, run.params)
    figure = mj.plots.behaviour(trained.learner, trained.params, trained.tasks(), KEY, episodes=40, panels=1)
    before, after = figure.axes[0].lines[0].get_ydata()
    assert after > -28 > before  # standing still returns −38
    assert len(figure.axes[1].lines) == 2 * 3 + 1

    @jax.jit
    def first_move(goal):
        return trained.learner.predict(trained.learner.adapt(trained.params, goal, KEY), jnp.zeros((1, 2)))[0]

    for goal in np.array([[0.4, -0.4], [-0.4, 0.4]], np.float32):
        assert (np.sign(first_move(goal)) == np.sign(goal)).all()


def test_rl2_learns_to_explore_and_is_scored_and_plotted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = "--set width=8 --set outer_rate=0.03 --set validation_episodes=4 --set decay_steps=600"
    assert metajax(f"train --method rl2 --data bandits --steps 300 {settings} --out run").exit_code == 0
    assert 5.8 < json.loads(metajax("eval run --json --plot run.png").stdout)["return"] < 6.8  # at random, 5
    assert (tmp_path / "run.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("spec --method maml --data navigation", "does not do control"),
        ("spec --method rl2 --data sinusoid", "does not do regression"),
        ("spec --method rl2 --data bandits --shots 5", "no ways, shots"),
        ("eval RUN --ways 3", "no ways, shots"),
        ("eval RUN --data bandits", "its own environment"),
        ("eval RUN --plot picture", "must end in one of"),
        ("demo RUN", "takes no examples"),
    ],
)
def test_commands_refuse_what_makes_no_sense(command, message, navigator):
    assert message in metajax(command.replace("RUN", str(navigator[0]))).stderr


def test_a_policy_is_no_classifier(navigator):
    with pytest.raises(mj.InputError, match="takes no examples"):
        mj.fit(np.eye(2), [0, 1], run=navigator[0])


@pytest.mark.parametrize("method", ["maml-trpo", "rl2"])
def test_a_users_environments_get_a_name_and_a_spec(method):
    mj.data.register_environments("corridors", CORRIDORS)
    try:
        spec = mj.recipes.resolve(method, "corridors", discount=0.5)
        assert mj.recipes.resolve(**json.loads(json.dumps(spec.choices()))) == spec
        assert mj.recipes.setup(spec).tasks is CORRIDORS
    finally:
        del ENVIRONMENTS["corridors"]
    with pytest.raises(mj.InputError, match="import the file that registers"):
        spec.learner()
