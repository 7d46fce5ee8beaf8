import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import metajax as mj
from metajax.experiments import Trial
from metajax.training.evaluate import score_episode
from tests.helpers import KEY, python

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def script(paper):
    return runpy.run_path(str(EXPERIMENTS / f"{paper}.py"))


def test_a_row_writes_its_result_and_a_shorter_run_does_not_replace_it(tmp_path):
    def run(steps, runs):
        options = [f"--steps={steps}", "--episodes=20", f"--runs={tmp_path / runs}", f"--results={tmp_path}"]
        return python(EXPERIMENTS / "maml.py", "sinusoid-5s-1step", *options).stdout

    table = run(30, "first")
    result = json.loads((file := tmp_path / "maml" / "sinusoid-5s-1step.json").read_text())
    assert result.keys() >= {"ci95", "seed", "hardware", "versions", "wall_seconds", "deviations"}
    assert [result[name] for name in ("metric", "published", "steps", "paper_steps")] == ["mse", 0.67, 30, 70_000]
    assert f"{result['measured']:.3f}" in table
    assert "| omniglot-5w1s | 98.7 | not run" in table
    assert "is kept" in run(2, "second")
    assert json.loads(file.read_text()) == result


class DryRun(Trial):
    """Traces a row's training and test without running them."""

    def train(self, name, setup, **options):
        def first_step():
            learner, episode = setup.learner, setup.tasks.sample(KEY)
            params = learner.init(KEY, episode)
            state = {"state": learner.init_state(params, episode)} if learner.init_state else {}
            loss, aux = learner.loss(params, episode, KEY, **state)
            return loss, mj.Run(params, aux.state, 0, 0, [], 0, None)

        loss, run = jax.eval_shape(first_step)
        assert loss.shape == ()
        return run

    def test(self, learner, run, tasks, episodes=0):
        return jax.eval_shape(lambda run: score_episode(learner, run.params, tasks.sample(KEY), KEY, run.state), run)


@pytest.mark.parametrize("paper", ["maml", "reptile", "meta_sgd"])
def test_every_row_traces(paper, monkeypatch):
    def stand_in(name):
        shape = (84, 84, 3) if name == "mini-imagenet" else (28, 28, 1)
        return mj.data.from_arrays(np.zeros((2_000, *shape), np.uint8), np.arange(2_000) % 100)

    monkeypatch.setattr(mj.data, "load", stand_in)
    for name, row in script(paper)["ROWS"].items():
        assert list(row.measure(DryRun(None, None, None, None, 0, [], {}))) == [
            "mse" if "sinusoid" in name else "accuracy"
        ]


@pytest.mark.parametrize("held_out", ["rand", "dogs"])
def test_imagenet_splits_on_a_stand_in(held_out):
    matching = script("matching")
    edges = ["n02077923", "n02085620", "n02113978", "n02114367"]  # the dogs, and their neighbours
    names = sorted({*matching["RANDOM"], *edges, *(f"n099{i:05}" for i in range(40))})
    data = matching["imagenet_split"](mj.data.from_arrays(np.zeros((len(names), 1)), names).all, held_out)
    assert sorted(data.train.names + data.val.names + data.test.names) == names
    if held_out == "rand":
        assert len(data.test) == 118
    else:
        assert [name in data.test.names for name in edges] == [False, True, True, False]


def test_hausdorff_gives_lakes_error(archives):
    score = script("siamese")["hausdorff"](Trial(None, None, None, None, 0, [], {}))
    assert score.mean == pytest.approx(1 - 0.3875)
