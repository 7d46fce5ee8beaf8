import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import metajax as mj
from metajax.core import storage
from metajax.training.folder import RunFolder
from tests.data.test_folders import write
from tests.helpers import SUPERVISED, assert_identical, metajax, python

SMALL = "--set width=8 --set tasks_per_step=4 --set validation_episodes=8"


@pytest.fixture(scope="module")
def glyph_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    python("-m", "metajax", *f"train --method maml --data glyphs --ways 4 --steps 150 {SMALL} --out {folder}".split())
    return folder


def test_train_then_eval(glyph_run):
    first, again, other = (
        json.loads(metajax(f"eval {glyph_run} --episodes 100 --json {seed}").stdout) for seed in ("", "", "--seed 1")
    )
    assert first == again != other
    assert first.keys() == {"accuracy", "ci95", "episodes", "transductive"}
    assert (first["episodes"], first["transductive"]) == (100, False)
    assert 0.5 < first["accuracy"] <= 1
    easier = json.loads(metajax(f"eval {glyph_run} --episodes 100 --ways 2 --shots 5 --json").stdout)
    assert easier["accuracy"] > first["accuracy"]
    record = json.loads((glyph_run / "run.json").read_text())
    assert (record["format"], record["settings"]["ways"]) == (2, 4)
    assert record["settings"]["training_data"][0] == mj.data.load("glyphs").train.fingerprint
    assert "jax" in record["versions"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --method mmal --data glyphs --out {new}", "no method 'mmal'"),
        ("train --method maml --data glyph --out {new}", "no data set 'glyph'"),
        ("train --out {new}", "needs a method"),
        ("train --method maml --data glyphs --shots 20 --out {new}", "has 20 examples"),
        ("train --method maml --data glyphs --ways 500 --out {new}", "need 500 classes"),
        ("train --method maml --data glyphs --norm batch --out {new}", "norm must be"),
        ("train --method maml --data glyphs --set widht=3 --out {new}", "no setting 'widht'"),
        ("train --method maml --data glyphs --set width=1.5 --out {new}", "whole number"),
        ("train --method maml --data glyphs --set model=vit --out {new}", "model must be"),
        ("train --method maml --data sinusoid --set model=conv4 --out {new}", "Conv4 takes"),
        ("train --method reptile --data glyphs --set inner=SGD --out {new}", "inner must be one of sgd"),
        ("train --method maml --data glyphs --set gradient=exact --out {new}", "gradient must be"),
        ("train --method maml --data glyphs --set seed=99999999999999999999 --out {new}", "seed cannot be"),
        ("train --method maml --data glyphs --set inner_rate=nan --out {new}", "inner_rate cannot be"),
        ("train --method maml --data glyphs --ways 1 --out {new}", "ways cannot be 1"),
        ("train --method maml --data sinusoid --ways 3 --out {new}", "have no ways"),
        ("train --spec {run}/best.safetensors --out {new}", "is not JSON"),
        ("eval {run} --ways 1", "at least 2"),
        ("train --method maml --data glyphs --ways 5 --out {run}", "ways was 4 and is now 5"),
        ("train --seed 3 --out {run}", "seed was 0 and is now 3"),
        ("train --method reptile --out {run}", "method was maml"),
        ("eval {new}", "not a run folder"),
        ("eval {run} --ways 9", "4 outputs"),
        ("eval {run} --data sinusoid", "regression"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing_behind(glyph_run, tmp_path, command, message):
    result = metajax(command.format(new=tmp_path / "new", run=glyph_run))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "new").exists()


def test_divergence_can_be_mended_in_the_same_folder(tmp_path):
    command = f"train --method maml --data sinusoid --steps 3 --out {tmp_path} --set inner_steps=9 --set inner_rate="
    assert "lower its rate" in metajax(command + "1000").stderr
    assert metajax(command + "0.001").exit_code == 0


@pytest.mark.parametrize("name", ["best.safetensors", "run.json"])
def test_a_damaged_file_is_named(glyph_run, tmp_path, name):
    file = shutil.copytree(glyph_run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:100])
    assert name in metajax(f"eval {file.parent}").stderr


def test_list():
    assert {"maml", "meta-sgd", "omniglot", "sinusoid", "tfds:NAME"} <= set(metajax("list").stdout.split())
    assert "inner_rate" in metajax("list maml").stdout


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    def command(name, steps):
        options = f"--method meta-sgd --data sinusoid --set validation_episodes=8 --steps {steps}"
        return ["-m", "metajax", "train", *options.split(), "--out", str(tmp_path / name)]

    log, logged = tmp_path / "broken" / "metrics.jsonl", 0
    for sent in (signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen([sys.executable, *command("broken", 10**7)]) as process:
            while not log.exists() or log.stat().st_size < logged + 500:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(sent)
        assert process.returncode == -sent
        logged = log.stat().st_size
    saved = int(RunFolder(tmp_path / "broken").checkpoints()[-1].stem)

    assert f"resuming from step {saved}" in python(*command("broken", saved + 700)).stderr
    python(*command("unbroken", saved + 700))
    assert_identical(*(storage.load(tmp_path / name / "best.safetensors") for name in ("broken", "unbroken")))
    broken, unbroken = (
        [{**json.loads(line), "seconds": 0} for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("broken", "unbroken")
    )
    assert broken == unbroken


@pytest.mark.parametrize("method", SUPERVISED)
def test_every_method_trains_reopens_and_ships(method, tmp_path):
    regresses = "regression" in mj.recipes.METHODS[method].defaults
    options = {"steps": 2, "tasks_per_step": 2, "validation_episodes": 2, "width": 8}
    if mj.recipes.METHODS[method].pretraining:
        options["pretraining_steps"] = 2
    run = mj.recipes.train(tmp_path / "run", method, "sinusoid" if regresses else "glyphs", **options)
    shutil.rmtree(tmp_path / "run-pretrained", ignore_errors=True)
    trained = mj.recipes.open_run(tmp_path / "run")
    assert_identical((trained.params, trained.state), (run.params, run.state))

    # Any run, a few examples and one unlabelled input give an answer, and so does the saved file on its own.
    if regresses:
        (support := tmp_path / "support.csv").write_text("x,y\n-2,1\n0,-1\n3,2\n")
        query = np.array([1.0])
    else:
        write(support := tmp_path / "support", "cat/1.png", "dog/2.png")
        query = support / "dog/2.png"
    classifier = mj.fit(support, run=tmp_path / "run")
    classifier.save(tmp_path / "file")
    shutil.rmtree(tmp_path / "run")
    (prediction,) = classifier.predict(query)
    assert np.isfinite(prediction.value) if regresses else sum(prediction.probabilities.values()) == pytest.approx(1)
    assert mj.load_classifier(tmp_path / "file").predict(query) == [prediction]


def test_classes_that_training_may_have_seen_are_not_scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "photos", *(f"{name}/{i}.png" for name in "abcd" for i in range(2)))
    metajax("train --method protonet --data photos --ways 2 --steps 1 --set size=16 --set width=4 --out run")
    monkeypatch.chdir(tmp_path / "run")
    assert "accuracy" in metajax("eval . --episodes 2").stdout
    write(tmp_path / "photos", *(f"{name}/{i}.png" for name in "efg" for i in range(2)), first_shade=99)
    assert "has changed since training" in metajax("eval .").stderr


def test_overlapping_benchmarks_are_not_scored(archives):
    trained = mj.recipes.Trained(None, None, None, mj.recipes.resolve("maml", "omniglot"), 0)
    with pytest.raises(mj.InputError, match="has seen 236 of the test classes"):  # 659 evaluation characters, less 423
        trained.evaluate(data="omniglot-lake")
