"""The papers' rows work, on small stand-ins for their data.

One row of each kind is traced. With METAJAX_TEST_EVERY_ROW=1, every row instead takes two real steps and is scored.
"""

import functools
import json
import os
import re

import jax
import numpy as np
import pytest

import metajax as mj
from metajax.apps.experiments import Trial, measure
from metajax.core.sources import as_source, example
from metajax.data.benchmarks import catalogue
from metajax.methods.optimizers import problems
from metajax.training.evaluate import score_episode
from tests.helpers import KEY
from tests.test_experiments import EXPERIMENTS, script

PAPERS = sorted(file.stem for file in EXPERIMENTS.glob("[!_]*.py"))
# These compute outside `Trial.train` and `Trial.test`, where a trace cannot stand in.
UNTRACEABLE = re.compile(
    r"alpha_tim/|distillation/|reweighting/|texts/|pretrained/|"
    r"fit(_tables)?/|less_than|learned_optimizer/|.*(hausdorff|verification|gan-|-delta)|parts/lake-runs$"
)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    names = [f"n{2085620 + i:08}" for i in range(0, 40_000, 200)] + script("matching")["RANDOM"]

    @functools.cache
    def load(name, **options):
        name, random = str(name), np.random.default_rng(0)
        shape = (16, 16, 1 if name.startswith(("omniglot", "mnist")) else 3)
        x = random.integers(0, 256, (len(names) * 40, *((49,) if name == "ptb" else shape)), np.uint8)
        return mj.data.from_arrays(x.astype(np.int16) if name == "ptb" else x, np.repeat(names, 40))

    def examples(name, split):
        classes = load(name).all
        return mj.Batch(classes.x[:400] / np.float32(255), classes.labels[:400] * (1 if name == "mnist" else 10))

    def lake_runs(**options):
        tasks = mj.data.episodes(load("omniglot").test, 20)
        return mj.data.Listed(jax.vmap(tasks.sample)(jax.random.split(KEY)))

    def meta_dataset(source, split, *_, **__):
        return mj.data.variable_episodes(getattr(load("photos"), split), max_ways=50, max_support=50, max_queries=1)

    for function in (load, examples, lake_runs, meta_dataset):
        monkeypatch.setattr(mj.data, function.__name__, function)
    monkeypatch.setattr(catalogue, "load_entry", lambda entry, *_: load(entry.source))
    monkeypatch.setattr(problems, "supervised", functools.partial(problems.supervised, batch_size=2))
    monkeypatch.setattr(mj.models, "ResNet12", functools.partial(mj.models.ResNet12, filters=(2, 2, 2, 2)))


def zeros(shapes):
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)


class Traced(Trial):
    def train(self, name, setup, **options):
        def first_step(source):
            learner, episode = setup.learner, example(source, KEY)
            params, init_state = learner.init(KEY, episode), getattr(learner, "init_state", None)
            loss, aux = learner.loss(
                params, episode, KEY, **{"state": init_state(params, episode)} if init_state else {}
            )
            return loss, mj.Run(params, aux.state, 0, 0, [], 0, None)

        loss, run = jax.eval_shape(first_step, as_source(setup.tasks))
        assert loss.shape == ()
        return run._replace(params=zeros(run.params), state=zeros(run.state))

    def test(self, learner, run, tasks, episodes=0):
        def first_episode(weights):
            episode = tasks.sample(KEY)
            params, state = weights or (learner.init(KEY, episode), None)
            return score_episode(learner, params, episode, KEY, state)

        metrics = zeros(jax.eval_shape(first_episode, run and (run.params, run.state)))
        metric = "accuracy" if "accuracy" in metrics else next(iter(metrics))
        return mj.Score(metric, np.zeros(1), details={name: value[None] for name, value in metrics.items()})


@pytest.mark.parametrize("paper", PAPERS)
def test_every_kind_of_row_traces(paper, monkeypatch):
    """Rows that differ only in their ways, shots or photographs are one kind."""
    trial, module = Traced(None, None, None, None, 0, [], {}), script(paper)
    monkeypatch.setattr(
        mj.recipes.Trained, "evaluate", lambda run, _, **choices: trial.test(run.learner, run, run.tasks(**choices))
    )
    alike = "|".join([r"\d+", "mini", "fc", "cifar-fs", *module.get("SOURCES", ()), *module.get("SMALL_SETS", ())])
    kinds = {re.sub(alike, "", name): name for name in module["ROWS"] if not UNTRACEABLE.match(f"{paper}/{name}")}
    if not kinds:
        pytest.skip("its rows cannot be traced: set METAJAX_TEST_EVERY_ROW=1 to run them")
    for name in kinds.values():
        expected = "return" if paper == "reinforcement" else "mse" if "sinusoid" in name else "accuracy"
        assert module["ROWS"][name].measure(trial).metric == expected, name


@pytest.mark.skipif(not os.environ.get("METAJAX_TEST_EVERY_ROW"), reason="takes an hour: set METAJAX_TEST_EVERY_ROW=1")
@pytest.mark.parametrize(
    "paper", sorted({*PAPERS} - {"alpha_tim", "fit", "fit_tables", "texts", "pretrained"})
)  # on real models
def test_every_row_runs(paper, tmp_path):
    models = {}

    class Brief(Trial):
        def train(self, name, setup, **options):
            if name not in models:
                models[name] = super().train(
                    name, setup._replace(tasks_per_step=1, validation=None), devices=1, **options
                )
            assert models[name].step == 2
            return models[name]

    for name, row in script(paper)["ROWS"].items():
        print(paper, name)  # a failure's last line
        result = measure(row, Brief(tmp_path, steps=2, max_minutes=None, episodes=2, seed=0, trained=[], notes={}))
        assert np.isfinite(json.loads(json.dumps(result))["measured"]), name
        jax.clear_caches()
