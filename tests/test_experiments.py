import functools
import json
import os
import re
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


def zeros(shapes):
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)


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
        return run._replace(params=zeros(run.params), state=zeros(run.state))

    def test(self, learner, run, tasks, episodes=0):
        def first_episode(run):
            episode = tasks.sample(KEY)
            params, state = (run.params, run.state) if run else (learner.init(KEY, episode), None)
            return score_episode(learner, params, episode, KEY, state)

        (metric,) = jax.eval_shape(first_episode, run)
        return mj.Score(metric, np.zeros(2))


@pytest.mark.parametrize(
    "paper", ["maml", "reptile", "meta_sgd", "protonet", "matching", "siamese", "meta_transfer", "other_methods"]
)
def test_every_kind_of_row_traces(paper, monkeypatch):
    """Rows that differ only in their ways, shots or photographs are one kind."""

    @functools.cache
    def stand_in(name, **options):
        shape = (28, 28, 1) if name.startswith("omniglot") else (49,) if name == "ptb" else (32, 32, 3)
        names = [f"n{2085620 + i:08}" for i in range(0, 40_000, 200)] + script("matching")["RANDOM"]
        return mj.data.from_arrays(np.zeros((25 * len(names), *shape), np.uint8), np.repeat(names, 25))

    monkeypatch.setattr(mj.data, "load", stand_in)
    monkeypatch.setattr(mj.data, "lake_runs", lambda: mj.data.episodes(stand_in("omniglot").test, 20))
    monkeypatch.setattr(
        mj.recipes.Trained,
        "evaluate",
        lambda self, _, **choices: trial.test(
            self.learner, mj.Run(self.params, self.state, *[0] * 5), self.tasks(**choices)
        ),
    )
    monkeypatch.setattr(mj.models, "ResNet12", functools.partial(mj.models.ResNet12, filters=(2,)))
    trial, rows = DryRun(None, None, None, None, 0, [], {}), script(paper)["ROWS"]
    kinds = {re.sub(r"\d+|mini|fc|cifar-fs", "", name): name for name in rows if "hausdorff" not in name}
    for name in rows.keys() - {"lake-runs-hausdorff"} if os.environ.get("METAJAX_TEST_EVERY_ROW") else kinds.values():
        assert rows[name].measure(trial).metric == ("mse" if "sinusoid" in name else "accuracy")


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
