import json

import numpy as np
import pytest
import safetensors.numpy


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
