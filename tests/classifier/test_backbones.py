import json
import shutil
from pathlib import Path

import jax
import matplotlib.cbook
import numpy as np
import optax
import pytest
from PIL import Image

import metajax as mj
from tests.helpers import KEY, assert_close, assert_identical, random_episode

# Written by scripts/benchmark/backbones.py, from transformers and timm with their own preprocessing.
MAKERS = Path(__file__).parents[1] / "makers_features.json"
PICTURES = np.random.default_rng(0).integers(0, 256, (5, 20, 31, 3), np.uint8)


@pytest.mark.parametrize("name", mj.classifier.CALIBRATED)
def test_features_match_the_makers_on_a_photograph(name, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path))
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    features = mj.backbones.load(name).embed([photo, photo.crop((0, 0, 512, 331)), photo.resize((32, 32))])
    assert_close(features, np.array(json.loads(MAKERS.read_text())[name]), rtol=0, atol=1e-3)


def test_the_largest_dinov2s_layers_match_transformers(tiny_backbone):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    backbone = mj.backbones.load(tiny_backbone)
    x = np.stack([backbone.preprocessing.cropped(picture) for picture in PICTURES]).transpose(0, 3, 1, 2)
    expected = transformers.Dinov2Model.from_pretrained(tiny_backbone)(torch.tensor((x / 255 - 0.5) / 0.25).float())
    assert_close(backbone.embed(PICTURES), expected.pooler_output.detach().numpy(), atol=1e-4)


def test_embeddings_are_cached_and_a_damaged_one_is_made_again(tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path))
    backbone, again = mj.backbones.load(tiny_backbone), mj.backbones.load(tiny_backbone)
    first = backbone.embed(PICTURES)
    vars(again)["forward"] = None
    assert_identical(again.embed(PICTURES[::-1]), first[::-1])
    next(tmp_path.rglob("*.npy")).write_bytes(b"")
    assert_identical(backbone.embed(PICTURES), first)


def test_a_backbone_is_a_model_for_any_learner(tiny_backbone):
    backbone, episode = mj.backbones.load(tiny_backbone), random_episode((8, 8, 1))
    learner = mj.meta_transfer(backbone.model, 3, steps=2)
    params = learner.init(KEY, episode)
    assert_identical(params["embedding"]["base"], backbone.weights)
    grads, _ = jax.jit(jax.grad(learner.loss, has_aux=True))(params, episode, KEY)
    assert optax.tree.norm(grads["embedding"]["base"]) == 0 < optax.tree.norm(grads["embedding"]["adapters"])


def test_a_folder_that_is_no_backbone_or_has_changed_is_named(tiny_backbone, tmp_path):
    folder = shutil.copytree(tiny_backbone, tmp_path / "copy")
    revision = mj.backbones.load(folder).revision
    (folder / "model.safetensors").write_bytes(b"<html>")
    with pytest.raises(mj.InputError, match="have changed"):
        mj.backbones.load(folder, revision)
    with pytest.raises(mj.InputError, match="damaged"):
        mj.backbones.load(folder)
    (folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(mj.InputError, match="is a bert"):
        mj.backbones.load(folder)
