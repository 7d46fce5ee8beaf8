import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import metajax as mj
from metajax.apps.experiments import Trial
from tests.helpers import python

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
