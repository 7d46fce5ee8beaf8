"""The real data sets, against their published splits and statistics."""

import importlib.util
import json
import os

import numpy as np
import pytest

import metajax as mj
from metajax.data.benchmarks import splits
from tests.helpers import python

PARTS = ("train", "val", "test")


def test_omniglot_is_vinyals_split(archives, published_splits):
    data = mj.data.load("omniglot")
    for part in PARTS:
        classes = getattr(data, part)
        ours = [f"{name}/rot{90 * turn:03}" for name in classes.names for turn in range(classes.rotations)]
        assert ours == sorted((published_splits / f"omniglot/splits/vinyals/{part}.txt").read_text().split())
    assert data.all.x.shape == (32_460, 28, 28, 1)
    assert data.all.x.mean() / 255 == pytest.approx(1 - 0.9195, abs=0.01)  # ink is 1


@pytest.mark.parametrize(
    ("name", "sizes"), [("omniglot-lake", [883, 81, 659]), ("omniglot-shuffled", [1100, 100, 423])]
)
def test_other_omniglot_splits(archives, name, sizes):
    assert [len(getattr(mj.data.load(name), part).names) for part in PARTS] == sizes


def test_lakes_test_classes_are_the_evaluation_archive(archives):
    labels = mj.data.examples("omniglot-lake", "evaluation").y
    assert np.array_equal(np.unique(labels), mj.data.load("omniglot-lake").test.ids)


@pytest.mark.parametrize("name", ["cifar-fs", "fc100"])
def test_cifar_splits(archives, published_splits, name):
    data = mj.data.load(name)
    for part in PARTS:
        published = (published_splits / f"cifar100/splits/{name.replace('-', '_')}/{part}.txt").read_text().split()
        assert sorted(name.split("/")[1] for name in getattr(data, part).names) == published
    means = mj.data.examples(name, "train").x.mean((0, 1, 2), dtype=np.float64)
    assert means == pytest.approx([0.507075, 0.486549, 0.440918], abs=1e-5)


def test_mini_imagenet_is_ravis_split(published_splits):
    for part in PARTS:
        published = (published_splits / f"mini_imagenet/splits/ravi/{part}.txt").read_text().split()
        assert list(getattr(splits, f"MINI_IMAGENET_{part.upper()}")) == published


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tensorflow extra")
def test_a_stock_tfds_builder_gives_the_same_mnist(archives, tmp_path):
    # With the archives at hand nothing is downloaded. TensorFlow stays in a process of its own.
    environment = {**os.environ, "TFDS_DATA_DIR": str(tmp_path), "METAJAX_CACHE": str(tmp_path)}
    python(
        "-m",
        "metajax",
        "train",
        "--method=maml",
        "--data=tfds:mnist",
        "--steps=2",
        f"--out={tmp_path}/run",
        env=environment,
    )
    stock = python("-c", "import metajax; print(metajax.data.load('tfds:mnist').all.fingerprint)", env=environment)
    assert stock.stdout.strip() == mj.data.load("mnist").all.fingerprint


def test_maml_learns_omniglot(archives, tmp_path):
    python("-m", "metajax", *f"train --method maml --data omniglot --steps 100 --out {tmp_path}".split())
    score = json.loads(python("-m", "metajax", "eval", tmp_path, "--split=val", "--episodes=100", "--json").stdout)
    assert score["accuracy"] > 0.7


def test_penn_treebank_hides_the_word_and_holds_out_words_and_text(archives):
    data = mj.data.load("ptb")
    words = [{name.split("/", 1)[1] for name in getattr(data, part).names} for part in PARTS]
    assert len(set.union(*words)) == sum(map(len, words))
    vocabulary = ["", "_", *sorted(set((archives / "ptb.train.txt").read_text().split()))]
    text = (archives / "ptb.test.txt").read_text()
    for row, label in list(zip(data.test.x, data.test.labels, strict=True))[::50]:
        word, shown = data.test.names[label].split("/", 1)[1], [vocabulary[token] for token in row]
        assert word not in shown
        assert shown[len(shown) // 2] == "_"
        assert " ".join(word if token == "_" else token for token in shown).strip() in text
