"""Runs that step together equal those that are trained one by one."""

import csv
import json
import re

import jax
import numpy as np
import optax
import pytest

import metajax as mj
from metajax.runs.comparing import Compared
from metajax.runs.latex import as_paper_table
from tests.helpers import LINEAR, assert_close, distance, linear_episode, metajax

EPISODES = [linear_episode(seed) for seed in range(7)]
TASKS = mj.data.Listed(EPISODES)
SMALL = "--data sinusoid --set width=3 --set tasks_per_step=2 --set validation_episodes=4"


def linear(rate=0.1):
    return mj.maml(LINEAR, mj.losses.mse, optax.sgd(rate))


def assert_same_run(actual, expected):
    def figures(run):
        lines = [{name: value for name, value in line.items() if name != "seconds"} for line in run.history]
        return run.params, run.last.params, run.step, run.best_step, lines

    assert_close(figures(actual), figures(expected))


@pytest.mark.parametrize("seeds", [[5, 1], [0, 2, 3]], ids=["runs over devices", "tasks over devices"])
def test_each_seed_is_its_own_run(seeds):
    arguments = linear(), TASKS, optax.adam(0.1), 7, 3
    options = {"validation": TASKS, "validate_every": 3, "log_every": 2, "devices": 2}
    runs = mj.sweep(*arguments, seeds=seeds, **options)
    assert list(runs) == [(seed, None) for seed in seeds]
    assert_same_run(runs[seeds[-1], None], mj.train(*arguments, jax.random.key(seeds[-1]), **options))
    assert distance(runs[seeds[0], None].params, runs[seeds[-1], None].params) > 0.01


def test_a_rate_reaches_both_loops_and_one_that_diverges_leaves_the_others_going():
    options = {"validation": (episode for episode in EPISODES), "devices": 1}
    with pytest.warns(UserWarning, match="rate-100.0-seed-0 diverged"):
        runs = mj.sweep(linear, EPISODES, optax.sgd, 20, 2, rates=[100, 0.01, 0.1], **options)
    assert runs[0, 100].step < 20
    assert_same_run(
        runs[0, 0.1], mj.train(linear(0.1), EPISODES, optax.sgd(0.1), 20, 2, validation=EPISODES, devices=1)
    )
    with pytest.raises(mj.DivergenceError):
        mj.sweep(linear(), TASKS, optax.sgd(1e9), 20, 2, seeds=2, devices=1)


def test_runs_resume_from_different_steps_and_stop_one_at_a_time(tmp_path):
    def stop_the_first(event):
        if event.step == 4 and not stopped:
            stopped.append(True)
            raise mj.callbacks.StopTraining

    stopped, arguments, options = [], (linear(), EPISODES, optax.adam(0.1)), {"log_every": 2, "devices": 1}
    begun = mj.sweep(*arguments, 7, 2, seeds=2, folder=tmp_path, callbacks=[stop_the_first], **options)
    assert [run.step for run in begun.values()] == [4, 7]
    resumed = mj.sweep(*arguments, 9, 2, seeds=3, folder=tmp_path, **options)
    for point, unbroken in mj.sweep(*arguments, 9, 2, seeds=3, **options).items():
        assert_same_run(resumed[point], unbroken)
    with pytest.raises(mj.InputError, match="several runs"):
        mj.train(*arguments, 9, 2, folder=tmp_path, **options)
    with pytest.raises(mj.InputError, match="one run"):
        mj.sweep(*arguments, 9, 2, folder=tmp_path / "seed-0", **options)


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (linear(), {"seeds": 0}, "at least 1"),
        (linear(), {"seeds": [1, 1]}, "twice"),
        (linear(), {"rates": [0.1]}, "function of the rate"),
        (linear, {}, "function of the rate"),
        (linear, {"rates": 0.1}, "list of numbers"),
        (linear, {"rates": [np.nan]}, "finite"),
        (lambda rate: linear(min(rate, 0.1)), {"rates": [0.1, 0.2]}, "only in arithmetic"),
    ],
)
def test_mistakes_are_named(learner, options, message):
    with pytest.raises(mj.InputError, match=message):
        mj.sweep(learner, TASKS, optax.sgd(0.1), 1, 1, devices=1, **options)


@pytest.mark.parametrize("setting", ["outer_rate", "inner_rate"])
def test_the_command_sweeps_and_each_folder_is_an_ordinary_run(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = metajax(f"train --out all --method maml {SMALL} --steps 5 --seed 3 --sweep {setting}=0.02,0.03").stdout
    assert printed.count("5 steps") == 2
    metajax(f"train --out one --method maml {SMALL} --steps 5 --seed 3 --set {setting}=0.03")
    swept, other, single = map(mj.recipes.open_run, (f"all/{setting}-0.03-seed-3", f"all/{setting}-0.02-seed-3", "one"))
    assert swept.spec == single.spec
    assert_close(swept.params, single.params)
    assert distance(swept.params, other.params) > 1e-3
    for command, message in {
        "train --out all --set width=4": "width was 3",
        "train --out all --sweep width=1,2": "over one of outer_rate, inner_rate",
        "train --out all --sweep proximal=1,2": f"holds a sweep over {setting}",
        "train --out all --sweep outer_rate=fast": "numbers",
        "eval all": "several runs",
    }.items():
        assert message in metajax(command).output


def test_seeds_are_added_resumed_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metajax(f"train --out run --method maml {SMALL} --steps 2 --seeds 1")
    metajax("train --out run --seeds 2 --steps 3")
    assert metajax("train --out run").stdout.count("3 steps") == 2
    assert json.loads((tmp_path / "run/sweep.json").read_text())["seeds"] == [0, 1]
    means = [mj.recipes.open_run(f"run/seed-{seed}").evaluate(20).mean for seed in range(2)]
    _, row, _ = csv.reader(metajax("compare run --episodes 20 --format csv").stdout.splitlines())
    assert row[:2] == ["run", "2"]
    latex = metajax("compare run --episodes 20 --format latex").stdout
    for figures in (row[2:5:2], re.search(r"MAML & 2 & \D*([\d.]+) \\pm ([\d.]+)", latex).groups()):
        assert_close(np.array(figures, float), np.array([np.mean(means), np.std(means, ddof=1)]), atol=1e-3)


def test_a_papers_table_has_names_spreads_and_the_best_in_bold():
    def entry(metric, seeds, method=None, **choices):
        scores = [mj.Score(metric, np.array([mean - 0.1, mean + 0.1])) for mean in seeds]
        return Compared("a_b", scores, scores[0], method and mj.recipes.resolve(method, "sinusoid", **choices))

    def table(metric, seeds):
        rows = [entry(metric, [0.5, 0.7], "maml", inner_rate=0.5), entry(metric, [0.8, 0.8], "maml")]
        return as_paper_table([*rows, entry(metric, seeds, "meta-sgd"), entry(metric, [0.2])]).splitlines()

    assert table("accuracy", [0.3, 0.4]) == [
        r"\begin{tabular}{lcc}",
        r"\hline",
        r"Method & Seeds & Accuracy (\%) $\pm$ s.d. over seeds \\",
        r"\hline",
        r"MAML, inner rate 0.5 & 2 & $60.00 \pm 14.14$ \\",
        r"MAML, inner rate 0.01 & 2 & $\mathbf{80.00 \pm 0.00}$ \\",
        r"Meta-SGD & 2 & $35.00 \pm 7.07$ \\",
        r"A\_b & -- & $20.00$ \\",
        r"\hline",
        r"\end{tabular}",
    ]
    lines = table("mse", [0.1])
    assert lines[2] == r"Method & Seeds & MSE $\pm$ 95\% interval \\"
    assert [line for line in lines if "mathbf" in line] == [r"Meta-SGD & 1 & $\mathbf{0.100 \pm 0.196}$ \\"]
