import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import jax
import matplotlib.cbook
import numpy as np
import optax
import pytest
from PIL import Image

import metajax as mj
from tests.data.test_folders import write
from tests.helpers import KEY, assert_close, assert_identical, random_episode

# Written by scripts/benchmark/backbones.py, from transformers and timm with their own preprocessing.
MAKERS = Path(__file__).parents[1] / "makers_features.json"
PICTURES = np.random.default_rng(0).integers(0, 256, (5, 20, 31, 3), np.uint8)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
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
    empty, zeroed, *_ = tmp_path.rglob("*.safetensors")
    empty.write_bytes(b"")
    zeroed.write_bytes(zeroed.read_bytes()[:-8] + bytes(8))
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
    (folder / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(mj.InputError, match="is a t5"):
        mj.backbones.load(folder)


def test_shards_and_a_classifiers_checkpoint_give_the_same_features(tiny_backbone, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.Dinov2ForImageClassification.from_pretrained(tiny_backbone).save_pretrained(
        tmp_path, max_shard_size="5KB"
    )
    shutil.copy(tiny_backbone / "preprocessor_config.json", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close(mj.backbones.load(tmp_path).embed(PICTURES), mj.backbones.load(tiny_backbone).embed(PICTURES))


@pytest.mark.parametrize(
    "changes",
    [{"do_center_crop": False, "size": {"height": 16, "width": 16}}, {"do_normalize": False}, {"do_rescale": False}],
)
def test_the_processors_settings_are_obeyed_as_transformers_obeys_them(changes, tiny_backbone, tmp_path):
    transformers = pytest.importorskip("transformers")
    file = shutil.copytree(tiny_backbone, tmp_path / "copy") / "preprocessor_config.json"
    file.write_text(json.dumps(settings := json.loads(file.read_text()) | changes))
    theirs = transformers.BitImageProcessorPil(**settings)(list(PICTURES), return_tensors="np").pixel_values
    ours = mj.backbones.load(file.parent).preprocessing
    assert_close(
        ours.normalised(np.stack([ours.cropped(p) for p in PICTURES])), theirs.transpose(0, 2, 3, 1), atol=1e-3
    )


def test_a_dropped_connection_to_the_hub_is_one_message(tmp_path):
    class Drop(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(4096)

    write(tmp_path / "support", "cat/1.png", "dog/1.png")
    with socketserver.TCPServer(("127.0.0.1", 0), Drop) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_address[1]}", "no_proxy": "127.0.0.1", "HF_HOME": "hub"}
        program = "import time; time.sleep = lambda _: None; import metajax.apps.cli as cli; cli.main()"
        command = [sys.executable, "-c", program, "fit", "support", "--out=file"]
        result = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert "could not be had from Hugging Face" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
