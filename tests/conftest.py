import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# The tests, and the programs that they start, mostly wait for the compiler.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):  # later ones lack the older, quicker code generator
    _quicker = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_quicker}"
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances are for float32, not TF32
gc.set_threshold(200_000)  # tracing makes many objects and little garbage
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
hypothesis.settings.load_profile("seeded")

if "METAJAX_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["METAJAX_CACHE"] = _cache.name


@pytest.fixture(autouse=True)
def no_compilation_cache(monkeypatch):
    """Or a command would switch it on for the rest of the test process."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def _folder_from(variable, reason):
    if not os.environ.get(variable):
        pytest.skip(f"needs {reason}: set {variable}")
    return Path(os.environ[variable])


@pytest.fixture
def archives():
    return _folder_from("METAJAX_ARCHIVES", "the official archives of the real data sets")


@pytest.fixture
def hub():
    if not os.environ.get("METAJAX_TEST_HUB"):
        pytest.skip("downloads pretrained models from Hugging Face: set METAJAX_TEST_HUB=1")


@pytest.fixture
def published_splits():
    return _folder_from("METAJAX_TEST_SPLITS", "the published lists of classes, as DATASET/splits/NAME/PART.txt")
