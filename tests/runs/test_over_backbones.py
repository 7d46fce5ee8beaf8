"""Runs that start from a pretrained backbone."""

import itertools
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import metajax as mj
from metajax.core import storage
from tests.helpers import assert_close, assert_identical, metajax
from tests.tiny_checkpoints import WORDS

SHORT = {"ways": 3, "validation_episodes": 4, "validate_every": 2}


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    """A class is a pair of words, among others that are noise."""
    monkeypatch.chdir(tmp_path)
    random, pairs = np.random.default_rng(0), itertools.combinations(WORDS[9:16], 2)
    rows = [(" ".join([*pair, *random.choice(WORDS[16:23], 6)]), "_".join(pair)) for pair in pairs for _ in range(12)]
    (frame := pd.DataFrame(rows, columns=["text", "label"])).to_csv("texts.csv", index=False)
    return frame


@pytest.mark.parametrize(("tune", "rate"), [("frozen", 0.02), ("lora", 0.03), ("whole", 0.02)])
def test_meta_training_helps_on_unseen_classes_and_fit_uses_the_run(tune, rate, tiny_encoder, texts):
    frozen, test = mj.backbones.load(tiny_encoder), mj.data.load("texts.csv").test
    before = mj.evaluate(
        mj.protonet(mj.PIXELS), {"embedding": {}, "head": {}}, mj.data.episodes(frozen.embedded(test)), 100
    )
    choices = f"--backbone {tiny_encoder} --tune {tune} --steps 100 --set outer_rate={rate}"
    assert metajax(f"train --method protonet --data texts.csv --out run {choices}").exit_code == 0
    assert mj.recipes.open_run("run").evaluate(100).mean > before.mean + 0.1
    _, baseline = mj.recipes.compare(["run"], 100)
    assert baseline.name == "frozen backbone" and abs(baseline.score.mean - before.mean) < 0.05
    stored = {name for file in Path("run").rglob("*.safetensors") for name in storage.load(file)[0]}
    assert any("words" in name for name in stored) == (tune == "whole")

    held = texts[texts.label.isin(test.names)]
    classifier = mj.fit(held[::4], run="run")
    classifier.save("c")
    assert_identical(mj.load_classifier("c").predict(held).probabilities, classifier.predict(held).probabilities)
    assert classifier.report(held[1::4]).accuracy["accuracy"] > 0.7


@pytest.mark.parametrize("method", ["maml", "reptile"])
def test_a_gradient_method_leaves_the_base_alone_and_resumes_exactly(method, tiny_encoder, texts, tmp_path):
    choices = {"backbone": str(tiny_encoder), "inner_steps": 2, **SHORT}
    unbroken = mj.recipes.train("one", method, "texts.csv", steps=4, **choices)
    mj.recipes.train("two", method, "texts.csv", steps=2, **choices)
    mj.recipes.train("two", steps=4, backbone=str(shutil.copytree(tiny_encoder, tmp_path / "moved")))
    assert_identical(mj.recipes.open_run("two").params, unbroken.params)

    few = texts[:36:4]
    mj.fit(few, run="two").save("c")
    assert not any("words" in name for name in storage.load(Path("c"))[0])
    adapted = mj.fit(few, run="two").head.adapted
    base = mj.adapters.keep(mj.adapters.pretrained(adapted), adapted)
    assert_identical(jax.tree.leaves(base), jax.tree.leaves(mj.backbones.load(tiny_encoder).weights))
    assert_close(mj.load_classifier("c").predict(few).probabilities, mj.fit(few, run="one").predict(few).probabilities)


@pytest.mark.parametrize("tune", ["frozen", "lora"])
def test_a_run_on_pictures_scores_an_episode_as_its_classifier_does(tune, tiny_backbone):
    pictures = np.random.default_rng(0).integers(0, 256, (15, 4, 8, 8, 3), np.uint8)
    for k, i in np.ndindex(15, 4):
        Path(f"pictures/{k}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[k, i]).save(f"pictures/{k}/{i}.png")
    mj.recipes.train("run", "protonet", "pictures", backbone=str(tiny_backbone), tune=tune, size=8, steps=2, **SHORT)
    run, x = mj.recipes.open_run("run"), pictures[:3, :2].swapaxes(0, 1)
    mj.fit(list(x[0]), list("abc"), run="run").save("c")
    inputs = [run.spec.backbone.embed(part) if tune == "frozen" else part / np.float32(255) for part in x]
    adapted = run.learner.adapt(run.params, mj.Batch(inputs[0], np.arange(3)), jax.random.key(0), state=run.state)
    expected = jax.nn.softmax(run.learner.predict(adapted, inputs[1]))
    assert_close(mj.load_classifier("c").predict(x[1]).probabilities, expected, atol=1e-4)


def test_reptile_keeps_its_own_outer_rate_over_a_backbone(tiny_encoder):
    assert mj.recipes.resolve("reptile", "texts.csv", backbone=tiny_encoder).outer.outer_rate > 0.05


def test_what_does_not_go_with_a_backbone_is_named(tiny_encoder, tiny_backbone, texts):
    texts.assign(amount=np.sin(texts.index)).to_csv("both.csv", index=False)
    for data, choices, message in [
        ("texts.csv", {"backbone": tiny_backbone}, "a backbone for pictures"),
        ("sinusoid", {"backbone": tiny_encoder}, "for pictures or texts"),
        ("sinusoid", {"tune": "frozen"}, "Name one with --backbone"),
        ("both.csv", {"backbone": tiny_encoder}, "--ignore: amount"),
    ]:
        with pytest.raises(mj.InputError, match=message):
            mj.recipes.resolve("maml", data, **choices)
