"""What version 0.1.0 stored opens, scores the same and resumes. That version wrote the files, and expected.json."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import metajax as mj
from tests.helpers import assert_close, metajax

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


def last_loss(run):
    return [line["loss"] for line in run.history if "loss" in line][-1]


@pytest.mark.parametrize("name", ["maml", "protonet", "reptile", "meta-transfer"])
def test_a_run_folder(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    assert_close(mj.recipes.open_run(folder).evaluate(8).values, np.array(EXPECTED[name]["values"]))
    assert (folder / "run.json").read_bytes() == (STORED / name / "run.json").read_bytes()
    assert "other settings" in metajax(f"train --out {folder} --set outer_rate=0.123").stderr
    assert_close(last_loss(mj.recipes.train(folder, steps=6)), EXPECTED[name]["loss at 6"])
    assert mj.recipes.open_run(folder).spec.outer.steps == 6


def test_a_scripts_folder(tmp_path):
    learner = mj.meta_sgd(mj.models.MLP(hidden=(4,)), mj.losses.mse, learn="head")
    folder = shutil.copytree(STORED / "script", tmp_path / "run")
    run = mj.train(learner, mj.data.sinusoids(), optax.adam(1e-2), 6, 2, folder=folder)
    assert_close(last_loss(run), EXPECTED["script"]["loss at 6"])


@pytest.mark.parametrize("name", ["table", "pictures"])
def test_a_classifier(name, tmp_path):
    query = np.array([[140.0, 0.45]]) if name == "table" else mj.data.load("glyphs").test.x[1]
    mj.load_classifier(again := shutil.copy(STORED / f"{name}.safetensors", tmp_path / "again")).save(again)
    for file in (STORED / f"{name}.safetensors", tmp_path / "again"):
        assert_close(mj.load_classifier(file).predict(query)[0].probabilities, EXPECTED[name])


def test_a_classifier_over_a_backbone_keeps_its_answers_its_threshold_and_its_examples(tiny_backbone, tmp_path):
    query = np.random.default_rng(1).integers(0, 256, (16, 16, 3), np.uint8)
    mj.load_classifier(STORED / "backbone.safetensors", backbone=tiny_backbone).save(tmp_path / "again")
    for classifier in (
        mj.load_classifier(STORED / "backbone.safetensors", tiny_backbone),
        mj.load_classifier(tmp_path / "again"),
    ):
        (prediction,) = classifier.predict(query, reject=True)
        assert_close(prediction.probabilities, EXPECTED["backbone"]["probabilities"], 1e-3)
        assert (prediction.label, classifier.examples.thumbnails.shape) == (
            EXPECTED["backbone"]["label"],
            (2, 64, 64, 3),
        )


def test_an_optimizer():
    optimizer, grads = mj.load_optimizer(STORED / "optimizer.safetensors"), np.float32([1, -2, 3])
    assert_close(optimizer.update(grads, optimizer.init(grads))[0], np.array(EXPECTED["optimizer"]))


def test_a_missing_setting_is_named(tmp_path):
    file = shutil.copytree(STORED / "maml", tmp_path / "run") / "run.json"
    record = json.loads(file.read_bytes())
    del record["settings"]["inner_rate"]
    file.write_text(json.dumps(record))
    assert "inner_rate" in metajax(f"eval {file.parent}").stderr
