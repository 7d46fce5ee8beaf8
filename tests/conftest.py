import gc
import json
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
import safetensors.numpy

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


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A folder like DINOv2-giant's, with a few random weights."""
    folder, random, width = tmp_path_factory.mktemp("backbone"), np.random.default_rng(0), 12
    config = {"model_type": "dinov2", "hidden_size": width, "num_attention_heads": 2, "num_hidden_layers": 2}
    config |= {"image_size": 20, "patch_size": 4, "hidden_act": "gelu", "layer_norm_eps": 1e-6, "use_swiglu_ffn": True}
    processor = {"size": {"shortest_edge": 14}, "crop_size": {"height": 12, "width": 12}, "resample": 3}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 4, 4), "layernorm": (width,)}
    shapes = {"embeddings.cls_token": (1, 1, width), "embeddings.position_embeddings": (1, 26, width)}
    for at in ("encoder.layer.0", "encoder.layer.1"):
        square = ("attention.query", "attention.key", "attention.value", "output.dense")
        layers |= {f"{at}.attention.{name}": (width, width) for name in square}
        layers |= {f"{at}.mlp.weights_in": (64, width), f"{at}.mlp.weights_out": (width, 32)}
        layers |= {f"{at}.norm{i}": (width,) for i in (1, 2)}
        shapes |= {f"{at}.layer_scale{i}.lambda1": (width,) for i in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    arrays = {
        name: (0.3 * random.normal(size=shape) + ("norm" in name and "weight" in name))
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file({name: a.astype("f") for name, a in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from tests.tiny_checkpoints import write_bag_of_words

    return write_bag_of_words(tmp_path_factory.mktemp("encoder"))
