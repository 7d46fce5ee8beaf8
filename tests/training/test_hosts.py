"""Two processes on loopback, with cluster detection off."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

import metajax as mj
from metajax.training.folder import RunFolder
from tests.helpers import assert_close

SETTINGS = {"tasks_per_step": 6, "validation_episodes": 7, "validate_every": 50, "width": 8}
PROGRAM = """
import sys, jax, metajax.apps.cli, metajax.training.journal as journal
jax.config.update("jax_num_cpu_devices", 2)
journal.SAVE_SECONDS, journal.SAVE_SHARE = 0, 1
metajax.apps.cli.main(sys.argv[1:])
"""


def launch(tmp_path, steps, program=PROGRAM):
    """Each host has a folder of its own, as without a shared disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"train --method maml --data sinusoid --out run --steps {steps}".split()
    command += [f"--set={name}={value}" for name, value in SETTINGS.items()]
    hosts = []
    for index in range(2):
        (tmp_path / str(index)).mkdir(exist_ok=True)
        env = {**os.environ, "METAJAX_HOSTS": f"127.0.0.1:{port},2,{index}", "JAX_PLATFORMS": "cpu"}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        hosts.append(
            subprocess.Popen([sys.executable, "-c", program, *command], cwd=tmp_path / str(index), env=env, **output)
        )
    return hosts


def test_two_hosts_match_one_and_resume_after_one_is_killed(tmp_path):
    folder = tmp_path / "0" / "run"
    hosts = launch(tmp_path, 10**6)
    try:
        while not (folder / "best.safetensors").exists():
            assert hosts[0].poll() is None, hosts[0].stderr.read()
            time.sleep(0.02)
        hosts[1].kill()
        assert hosts[0].wait(200) != 0
        saved = int(RunFolder(folder).checkpoints()[-1].stem)
        hosts = launch(tmp_path, steps := saved + 60)
        (printed, errors), (quiet, _) = (host.communicate(timeout=200) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], errors
    assert f"resuming from step {saved}" in errors
    assert f"{steps} steps" in printed
    assert "steps" not in quiet
    assert not list((tmp_path / "1").iterdir())

    alone = mj.recipes.setup(mj.recipes.resolve("maml", "sinusoid", steps=steps, **SETTINGS)).train(devices=1)
    assert_close(mj.recipes.open_run(folder).params, alone.params, 1e-3, 1e-4)
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert_close(*([line.get("loss") or line["val_mse"] for line in lines] for lines in (logged, alone.history)), 1e-3)


SLOW_LAST_SAVE = """
import time, metajax.training.journal as journal
close = journal.Journal.close
def slowly(self, *arguments, **options):
    time.sleep(2 if self.folder else 0)
    best = close(self, *arguments, **options)
    open("saved", "w").close()
    return best
journal.Journal.close = slowly
"""


def test_after_sigterm_no_host_ends_before_the_first_has_saved(tmp_path):
    hosts = launch(tmp_path, 10**6, SLOW_LAST_SAVE + PROGRAM)
    try:
        while not (tmp_path / "0/run/best.safetensors").exists():
            assert hosts[0].poll() is None, hosts[0].stderr.read()
            time.sleep(0.02)
        for host in hosts:
            host.terminate()
        hosts[1].wait(200)
        assert (tmp_path / "0/saved").exists()
    finally:
        for host in hosts:
            host.kill()
            host.communicate()


def test_a_malformed_setting_is_named(monkeypatch):
    monkeypatch.setenv("METAJAX_HOSTS", "127.0.0.1:1,2,2")
    with pytest.raises(mj.InputError, match="INDEX from 0"):
        mj.join_hosts()
