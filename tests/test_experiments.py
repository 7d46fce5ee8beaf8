import json
import re
import runpy
import shutil
import subprocess
import sys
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
    assert "is kept" in run(2, "second")
    assert json.loads(file.read_text()) == result


def test_a_rerun_is_shown_beside_the_record_and_a_changed_row_is_refused(tmp_path):
    copy = shutil.copytree(EXPERIMENTS, tmp_path / "experiments")
    before = {file: file.read_bytes() for file in copy.glob("results/maml/*")}
    command = [sys.executable, copy / "maml.py", "sinusoid-5s-1step", "--steps=2", "--episodes=2", "--seed=1"]
    table = python(*command[1:], cwd=tmp_path).stdout
    recorded, own = (
        json.loads(file.read_text())["measured"]
        for file in (
            copy / "results/maml/sinusoid-5s-1step.json",
            tmp_path / "runs/results/maml/sinusoid-5s-1step-seed1.json",
        )
    )
    assert re.search(rf"{recorded:.3f} .*{own:.3f} .*seed 1, 2 steps", table)
    assert {file: file.read_bytes() for file in copy.glob("results/maml/*")} == before

    script = (copy / "maml.py").read_text()
    assert "optax.sgd(0.01)" in script
    (copy / "maml.py").write_text(script.replace("optax.sgd(0.01)", "optax.sgd(0.02)"))
    assert (
        "holds a run with other settings"
        in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    )


def test_papers_are_listed_and_a_row_prints_its_spec(tmp_path):
    assert {"maml", "protonet"} <= set(python("-m", "metajax", "reproduce", cwd=tmp_path).stdout.split())
    spec = json.loads(python("-m", "metajax", "reproduce", "defaults", "maml-sinusoid", "--spec", cwd=tmp_path).stdout)
    assert mj.recipes.resolve(**spec) == mj.recipes.resolve("maml", "sinusoid")


@pytest.mark.parametrize("held_out", ["rand", "dogs"])
def test_imagenet_splits_on_a_stand_in(held_out):
    matching = script("matching")
    edges = ["n02077923", "n02085620", "n02113978", "n02114367"]  # the dogs, and their neighbours
    names = sorted({*matching["RANDOM"], *edges, *(f"n099{i:05}" for i in range(40))})
    data = matching["imagenet_split"](mj.data.from_arrays(np.arange(len(names))[:, None], names).all, held_out)
    assert sorted(data.train.names + data.val.names + data.test.names) == names
    if held_out == "rand":
        assert len(data.test) == 118
    else:
        assert [name in data.test.names for name in edges] == [False, True, True, False]


def test_hausdorff_gives_lakes_error(archives):
    score = script("siamese")["hausdorff"](Trial(None, None, None, None, 0, [], {}))
    assert score.mean == pytest.approx(1 - 0.3875)
