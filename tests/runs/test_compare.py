import csv

import jax
import numpy as np
import pytest

import metajax as mj
from metajax.core import tabulate
from tests.helpers import assert_close, metajax


def test_runs_are_paired_on_the_same_episodes_and_seeds_share_a_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {"=a_0": {}, "a1": {"seed": 1}, "b": {"width": 3}}
    for name, choices in runs.items():
        mj.recipes.train(name, "maml", "sinusoid", steps=3, validation_episodes=2, tasks_per_step=1, **choices)
    first, second, other = (mj.recipes.open_run(name).evaluate(40).values for name in runs)
    tasks = mj.data.sinusoids(10, 100)
    episodes = [tasks.sample(jax.random.split(jax.random.fold_in(jax.random.key(0), i))[0]) for i in range(40)]
    baseline = np.mean([np.square(query.y - support.y.mean()).mean() for support, query, _ in episodes])

    _, a, b, last = csv.reader(metajax("compare =a_0 a1 b --episodes 40 --format csv").stdout.splitlines())
    gaps = other - (first + second) / 2
    assert [a[:2], b[:2], last[0]] == [["'=a_0", "2"], ["b", "1"], "support mean"]
    expected = [abs(first.mean() - second.mean()) / 2**0.5, gaps.mean(), 1.96 * gaps.std(ddof=1) / 40**0.5, baseline]
    assert_close(np.array([a[4], b[5], b[6], last[2]], float), np.array(expected), atol=1e-3)
    assert metajax("audit b").exit_code == 0


def test_only_scores_of_as_many_episodes_are_paired():
    with pytest.raises(mj.InputError, match="same episodes"):
        mj.Score("mse", np.ones(3)).minus(mj.Score("mse", np.ones(1)))


def test_names_stay_text_in_every_format():
    rows = [["run", "x"], ["-a|<b>_100%\\\n", -1.5]]
    assert tabulate.as_markdown(rows).splitlines()[2] == r"| -a\|\<b\>\_100%\\\\n | -1.5 |"
    assert tabulate.as_csv(rows).splitlines()[1] == r"'-a|<b>_100%\\n,-1.5"
    assert r"-a\textbar{}\textless{}b\textgreater{}\_100\%\textbackslash{}" in tabulate.latex_text(rows[1][0])
