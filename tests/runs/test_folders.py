"""A figure belongs to the settings and the data that it is shown with, and nothing of the user's is overwritten."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from PIL import Image

import metajax as mj
from tests.helpers import assert_close, assert_identical, blobs, metajax, smooth_net

SMALL = {"width": 4, "tasks_per_step": 2, "validation_episodes": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(path, classes, rename=""):
    rows = [[*x, rename + classes.names[label]] for x, label in zip(classes.x.tolist(), classes.labels, strict=True)]
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([[*"abcdef", "label"], *rows])


def write_pictures(folder, classes, ink=lambda picture: picture):
    for row, (picture, label) in enumerate(zip(classes.x, classes.labels, strict=True)):
        (parent := Path(folder, classes.names[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(ink(picture[..., 0])).save(parent / f"{row}.png")


def test_training_classes_are_never_scored_as_unseen_from_any_file():
    write_table("all.csv", (data := blobs()).all)
    mj.recipes.train("run", "protonet", "all.csv", steps=1, **SMALL)
    Path("all.csv").unlink()
    write_table("renamed.csv", data.train, "other ")
    write_table("more.csv", blobs(seed=1).all.subset(data.train.names))
    write_table("unseen.csv", data.test)
    for command in ("eval", "compare"):
        assert "has seen 5 of the test classes" in metajax(f"{command} run --data renamed.csv").stderr
    assert "has seen" in metajax("eval run --data renamed.csv --new-classes").stderr
    assert "--new-classes" in metajax("eval run --data more.csv").stderr
    assert "accuracy" in metajax("eval run --data more.csv --new-classes --episodes 2").stdout
    assert "accuracy" in metajax("eval run --data unseen.csv --split all --episodes 2").stdout


def test_only_runs_that_differ_in_nothing_but_the_seed_share_a_row():
    for name, (steps, seed) in {"short": (2, 0), "long": (4, 1), "other": (2, 2)}.items():
        mj.recipes.train(name, "maml", "sinusoid", steps=steps, decay_steps=9, seed=seed, **SMALL)
    shutil.copytree("long", "copy")
    rows = mj.recipes.compare(["short", "long", "other", "copy"], 4)
    assert [(row.name, len(row.scores)) for row in rows[:-1]] == [("short", 2), ("long", 1), ("copy", 1)]


CHANGES = {
    "inner rate": {"learner": mj.maml(smooth_net(1), mj.losses.mse, optax.sgd(0.02))},
    "first order": {"learner": mj.fomaml(smooth_net(1), mj.losses.mse, optax.sgd(0.01))},
    "activation": {"learner": mj.maml(mj.models.MLP(1, (16,)), mj.losses.mse, optax.sgd(0.01))},
    "outer rate": {"optimizer": optax.adam(2e-3)},
    "optimizer": {"optimizer": optax.adam(1e-3, nesterov=True)},
}


def test_a_scripts_folder_notices_another_learner_or_optimizer():
    def train(steps, **changes):
        usual = {"learner": mj.maml(smooth_net(1), mj.losses.mse, optax.sgd(0.01)), "optimizer": optax.adam(1e-3)}
        return mj.train(**usual | changes, tasks=mj.data.sinusoids(), steps=steps, tasks_per_step=2, folder="run")

    train(2)
    for change in CHANGES.values():
        with pytest.raises(mj.InputError, match=f"other settings: the {next(iter(change))}"):
            train(2, **change)
    assert train(3).step == 3


def test_pretraining_that_is_stopped_and_a_run_that_is_extended_are_as_unbroken():
    options = "--method meta-transfer --data glyphs --set pretraining_steps=3 --set decay_steps=4 --set inner_steps=2"
    options += " --set model=mlp --set queries=2 --set pretraining_validation_episodes=2"
    options += "".join(f" --set {name}={value}" for name, value in SMALL.items())
    stopped = metajax(f"train {options} --steps 2 --max-minutes 0 --out broken").stdout
    assert "of its pre-training" in stopped
    assert "has no weights yet" in metajax("eval broken").stderr
    assert "2 steps" in metajax("train --out broken").stdout
    metajax("train --out broken --steps 4")
    metajax(f"train {options} --steps 4 --out unbroken")
    broken, unbroken = map(mj.recipes.open_run, ("broken", "unbroken"))
    assert (broken.spec, broken.spec.pretraining.outer.steps) == (unbroken.spec, 3)
    assert_identical(broken.params, unbroken.params)


def test_eval_and_fit_read_dark_ink_as_training_saw_it():
    mj.recipes.train("run", "protonet", "glyphs", steps=1, train_ways=5, **SMALL)
    glyphs = mj.data.load("glyphs").test
    glyphs = glyphs.subset(glyphs.names[:5]).first(3)
    write_pictures("light", glyphs)
    write_pictures("dark", glyphs, lambda picture: 255 - picture)
    run = mj.recipes.open_run("run")
    for folder in ("light", "dark"):
        for x in (255 * mj.fit(folder, run="run").examples.x, run.tasks(folder, "all").pool.x):
            assert sorted(np.uint8(np.round(x)).reshape(15, -1).tolist()) == sorted(glyphs.x.reshape(15, -1).tolist())


@pytest.mark.parametrize("content", ['{"name": "mine"}', '{"format": 1, "settings": {}}', "[]", "not JSON"])
def test_another_programs_folder_is_left_alone(content):
    files = {"run.json": content, "metrics.jsonl": "mine", "curves.png": "mine"}
    Path("theirs").mkdir()
    for name, text in files.items():
        Path("theirs", name).write_text(text)
    assert "another program's" in metajax("train --method maml --data sinusoid --steps 1 --out theirs").stderr
    assert {file.name: file.read_text() for file in Path("theirs").iterdir()} == files


def test_a_moved_project_resumes_and_audits():
    Path("old").mkdir()
    write_table("old/rows.csv", blobs().all)
    mj.recipes.train("old/run", "protonet", "old/rows.csv", steps=1, **SMALL)
    Path("old").rename("new")
    assert mj.recipes.train("new/run", steps=2).step == 2
    Path("new/rows.csv").rename("elsewhere.csv")
    assert "Say where it is now" in metajax("audit new/run").stderr
    assert metajax("audit new/run --data elsewhere.csv").exit_code == 0
    write_table("different.csv", blobs(seed=1).all)
    assert "does not hold the data" in metajax("train --out new/run --data different.csv --steps 3").stderr
    assert mj.recipes.train("new/run", data="elsewhere.csv", steps=3).step == 3


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("run.json", b'"inner_rate": 0.01', b'"inner_rate": 0.09'),
        ("run.json", b'"shots"', b'"shoes"'),
        ("best.safetensors", b'step\\": 2', b'step\\": 7'),
    ],
)
def test_a_changed_digit_is_noticed(file, old, new):
    mj.recipes.train("run", "maml", "sinusoid", steps=2, **SMALL)
    content = Path("run", file).read_bytes()
    assert old in content
    Path("run", file).write_bytes(content.replace(old, new))
    with pytest.raises(mj.InputError, match=f"{file} is .*damaged"):
        mj.recipes.open_run("run")


def test_pretraining_on_data_that_has_since_changed_is_refused():
    write_table("rows.csv", blobs().all)
    mj.recipes.train("first", "simple-shot", "rows.csv", steps=1, **SMALL)
    assert mj.recipes.resolve("meta-transfer", "rows.csv", pretrained="first").model.width == 4
    write_table("rows.csv", blobs(classes=40).all)
    with pytest.raises(mj.InputError, match="may know its test classes"):
        mj.recipes.resolve("meta-transfer", "rows.csv", pretrained="first")


def test_a_run_that_could_never_be_scored_is_refused_before_training():
    write_table("rows.csv", blobs().all)
    result = metajax("train --method protonet --data rows.csv --ways 10 --out run")
    assert "split test: 10-way episodes need 10 classes, but this split has 6" in result.stderr
    assert not Path("run").exists()


OWN_METHOD = '''
import metajax as mj

class Sharp(mj.recipes.Method, frozen=True):
    """Prototypes, with sharper logits."""

    name = "sharp"
    fixed_ways = False
    sharpness: float = 2.0

    def learner(self, task):
        plain = mj.protonet(task.network(None))
        return plain._replace(predict=lambda *arguments: self.sharpness * plain.predict(*arguments))
'''


def test_a_users_own_method_is_the_equal_of_a_shipped_one(monkeypatch):
    Path("my_sharp.py").write_text(OWN_METHOD)
    write_table("rows.csv", blobs().all)
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        for seed in range(2):
            options = f"--data rows.csv --steps 2 --seed {seed} --set sharpness=3 --set validation_episodes=2"
            assert metajax(f"--import my_sharp.py train --method sharp {options} --out run{seed}").exit_code == 0
        assert "sharper logits" in metajax("list").stdout
        assert mj.recipes.open_run("run0").spec.method.sharpness == 3
        assert "| run0 | 2 |" in metajax("compare run0 run1 --episodes 4").stdout
        assert metajax("audit run0").exit_code == metajax("fit rows.csv --run run0 --out file").exit_code == 0
        predictions = json.loads(metajax("predict file rows.csv --json").stdout.splitlines()[0])
        assert_close(sum(predictions["probabilities"].values()), 1)
    finally:
        mj.recipes.METHODS.pop("sharp", None)
    # The file that defines it is still within reach, but only the user may ask for it.
    for command in ("eval run0", "predict file rows.csv"):
        assert "--import FILE.py" in metajax(command).stderr
