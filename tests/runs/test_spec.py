"""A spec is checked, printed, read back and compared as one value."""

import json
from pathlib import Path

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metajax as mj
from metajax.runs.spec import from_flat
from tests.helpers import KEY, SUPERVISED, assert_close, distance, maml_by_hand, meta_gradient, metajax

GRADIENT_METHODS = [name for name, method in mj.recipes.METHODS.items() if "inner" in method.__struct_fields__]
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "inner_rate": st.floats(0, 10),
        "seed": st.integers(0, 2**32 - 1),
        "bfloat16": st.booleans(),
        "inner": st.sampled_from(["adam", "layer-rates"]),
        "shots": st.integers(1, 9),
    },
)


@given(SETTINGS)
def test_settings_mean_the_same_as_text_and_survive_json(settings):
    spec = mj.recipes.resolve("maml", "sinusoid", **settings)
    assert spec.choices().items() >= settings.items()
    assert mj.recipes.resolve("maml", "sinusoid", **{name: str(value) for name, value in settings.items()}) == spec
    assert from_flat(json.loads(json.dumps(spec.flat()))) == spec


@pytest.mark.parametrize("method", SUPERVISED)
def test_a_printed_spec_gives_the_same_run(method, tmp_path):
    printed = metajax(f"spec --method {method} --data glyphs --ways 3 --set outer_rate=0.25").stdout
    (tmp_path / "spec.json").write_text(printed)
    assert metajax(f"spec --spec {tmp_path}/spec.json").stdout == printed
    assert mj.recipes.resolve(**json.loads(printed)) == mj.recipes.resolve(method, "glyphs", ways=3, outer_rate=0.25)


def test_a_runs_spec_trains_its_twin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metajax("train --method anil --data sinusoid --steps 3 --set validation_episodes=2 --seed 7 --out first")
    Path("spec.json").write_text(metajax("spec first").stdout)
    assert metajax("train --spec spec.json --out second").exit_code == 0
    first, second = map(mj.recipes.open_run, ("first", "second"))
    assert (first.spec, distance(first.params, second.params)) == (second.spec, 0)


@pytest.mark.parametrize("method", GRADIENT_METHODS)
@pytest.mark.parametrize("choice", [{"adapt": "body"}, {"inner": "rmsprop"}, {"gradient": "first-order"}])
def test_each_choice_changes_the_meta_gradient_of_every_gradient_method(method, choice):
    small = {"model": "mlp", "width": 4, "ways": 2, "inner_steps": 2, "inner_rate": 0.3}
    usual = mj.recipes.resolve(method, "glyphs", **small)
    if usual.choices().items() >= choice.items():
        choice = {"gradient": "unrolled"} if "gradient" in choice else {"adapt": "all"}
    episode = mj.data.episodes(mj.data.load("glyphs").val, 2, 10, 2).sample(KEY)

    def gradient_size(spec):
        learner = spec.learner()
        params = optax.tree.add_scale(start := learner.init(KEY, episode), 0.1, optax.tree.random_like(KEY, start))
        return float(optax.tree.norm(meta_gradient(learner, params, episode)))

    assert gradient_size(usual.changed(choice)) != pytest.approx(gradient_size(usual), rel=1e-5)


def test_the_choices_by_name_are_those_written_by_hand():
    learner = mj.recipes.resolve("maml", "sinusoid", adapt="head", inner_steps=2, inner_rate=0.03).learner()
    episode = mj.data.sinusoids().sample(KEY)
    params, model = learner.init(KEY, episode), mj.models.MLP(1, (40, 40))
    adapts = {name: dict.fromkeys(layer, layer["bias"].size == 1) for name, layer in params.items()}
    expected = maml_by_hand(lambda w, x: model.apply({"params": w}, x), mj.losses.mse, params, episode, 0.03, 2, adapts)
    assert_close(meta_gradient(learner, params, episode), expected[1])


@pytest.mark.parametrize(("name", "optimizer"), [("sgd", optax.sgd), ("rmsprop", optax.rmsprop)])
def test_reptile_steps_with_the_optimizer_that_is_named(name, optimizer):
    choices = {"inner": name, "inner_steps": 3, "inner_rate": 0.01}
    learner, episode = mj.recipes.resolve("reptile", "sinusoid", **choices).learner(), mj.data.sinusoids().sample(KEY)
    by_hand = mj.reptile(mj.models.MLP(1, (40, 40)), mj.losses.mse, optimizer(0.01), 3, batch_size=10)
    params = learner.init(KEY, episode)
    assert_close(meta_gradient(learner, params, episode), meta_gradient(by_hand, params, episode))


def test_numbers_from_a_sweep_are_settings():
    assert mj.recipes.resolve("maml", "sinusoid", seed=np.int64(3), inner_rate=np.float32(0.5)).outer.seed == 3
