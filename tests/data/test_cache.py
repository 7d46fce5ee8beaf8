"""Caches stay within bounds, and mend themselves."""

import os
import subprocess
import sys

import numpy as np
import pytest

import metajax as mj
from metajax.core.cache_folder import trim
from tests.data.test_folders import write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METAJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_zeroed_bytes_are_noticed_and_made_again(cache, tmp_path):
    folder = write(tmp_path / "in", "cat/a.png", "dog/a.png")
    expected = np.array(mj.data.load(folder).all.x)
    file = next(cache.rglob("x.npy"))
    file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    with pytest.warns(UserWarning, match="damaged"):
        assert np.array_equal(mj.data.load(folder).all.x, expected)


def test_an_edited_folder_replaces_its_arrays(cache, tmp_path):
    for count in range(1, 4):
        assert len(mj.data.load(write(tmp_path / "in", f"cat/{count}.png", first_shade=count)).all.x) == count
    assert len(list(cache.rglob("x.npy"))) == 1


def test_the_entries_used_longest_ago_go_first(tmp_path):
    for age, name in enumerate("bcad"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    trim(tmp_path.iterdir(), 25)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["b", "c"]


def test_a_truncated_compiled_program_is_replaced_quietly(cache, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    program = """
import jax, metajax.apps.console
with metajax.apps.console.program():
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    assert jax.jit(lambda x: 2 * x)(4) == 8
"""

    def sizes_after_a_run():
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert (result.returncode, "compilation cache" in result.stderr) == (0, False), result.stderr
        return {file: file.stat().st_size for file in cache.glob("compiled/*-cache")}

    for file in (files := sizes_after_a_run()):
        os.truncate(file, 20)
    sizes_after_a_run()
    sizes = sizes_after_a_run()
    assert sizes.keys() == files.keys()
    assert min(sizes.values()) > 20
