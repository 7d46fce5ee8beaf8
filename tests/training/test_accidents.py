"""A full disk, a kill during a save and damaged files end in a clear message or a recovery, with nothing lost."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboardX.record_writer import RecordWriter

import metajax as mj
from tests.helpers import assert_close, assert_identical, metajax

SETTINGS = {"validation_episodes": 2, "tasks_per_step": 2, "width": 200}
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
KILLED_WHILE_SAVING = """
import os, sys
sys.addaudithook(lambda event, args: event == "os.rename" and "checkpoints" in str(args[0]) and os.kill(os.getpid(), 9))
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    mj.recipes.train(folder / "run", "maml", "sinusoid", steps=2, **SETTINGS)
    shutil.copytree(folder / "run", folder / "unharmed")
    return folder / "run", mj.recipes.train(folder / "unharmed", steps=4)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


@pytest.mark.parametrize("accident", [FULL_DISK, KILLED_WHILE_SAVING])
def test_a_save_that_fails_leaves_the_last_checkpoint(accident, run, original):
    program = f"{accident}\nimport metajax.apps.cli; metajax.apps.cli.main()"
    command = [sys.executable, "-B", "-c", program, "train", "--steps=4", f"--out={run}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if accident == FULL_DISK:
        assert "Could not write" in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr
    else:
        assert result.returncode == -9
    assert_identical(mj.recipes.open_run(run).params, mj.recipes.open_run(original[0]).params)
    assert_close(mj.recipes.train(run).params, original[1].params)


@pytest.mark.parametrize(
    ("file", "command"),
    [("metrics.jsonl", "train --out"), ("checkpoints/2.safetensors", "train --out"), ("best.safetensors", "eval")],
)
def test_a_damaged_file_is_named(file, command, run):
    content = (run / file).read_bytes()
    (run / file).write_bytes(content[:-9] + b"\xff\0\0" + content[-6:])
    result = metajax(f"{command} {run}")
    assert f"{file} is" in result.stderr
    assert "damaged" in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_tensorboard_is_a_message(run, monkeypatch):
    start = RecordWriter.__init__
    monkeypatch.setattr(RecordWriter, "__init__", lambda writer, path: start(writer, "/dev/full"))
    result = metajax(f"train --steps 4 --out {run}")
    assert "No space left" in result.stderr.splitlines()[-1]
    assert mj.recipes.open_run(run).step >= 2
