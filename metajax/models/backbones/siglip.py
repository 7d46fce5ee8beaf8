"""SigLIP (Zhai et al. 2023), which embeds a picture near the words that describe it."""

from typing import Any

import numpy as np

from metajax.core.types import Tree
from metajax.models.backbones import tokens
from metajax.models.backbones.checkpoint import Checkpoint, usual_shape
from metajax.models.backbones.encoders import LIMITS
from metajax.models.backbones.text import TextTransformer
from metajax.models.backbones.transformer import Shape
from metajax.models.backbones.vision import VisionTransformer, patches

# A configuration leaves out what is as in the base model.
BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
BASE_ALSO = {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
NAMES = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")} | {"output": "self_attn.out_proj"}
NAMES |= {"norm1": "layer_norm1", "norm2": "layer_norm2", "expand": "mlp.fc1", "contract": "mlp.fc2"}


def pictures(checkpoint: Checkpoint) -> tuple[VisionTransformer, Tree]:
    checkpoint, shape, blocks = _tower(checkpoint, "vision")
    arrays = checkpoint.arrays
    grid = arrays["embeddings.position_embedding.weight"]
    preprocessing, patch, weights = patches(checkpoint, "embeddings.patch_embedding", grid)
    names = {"output": "attention.out_proj", "norm": "layernorm", "expand": "mlp.fc1", "contract": "mlp.fc2"}
    probe = {"token": arrays["head.probe"]} | {ours: checkpoint.layer(f"head.{name}") for ours, name in names.items()}
    kernels, biases = (np.split(arrays[f"head.attention.in_proj_{part}"], 3) for part in ("weight", "bias"))
    for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
        probe[name] = {"kernel": kernel.T, "bias": bias}
    weights |= blocks | {"norm": checkpoint.layer("post_layernorm"), "probe": probe}
    return VisionTransformer(preprocessing, shape, patch, False, float(np.exp(arrays["logit_scale"].item()))), weights


def captions(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    checkpoint, shape, blocks = _tower(checkpoint, "text")
    words, positions = (checkpoint.arrays[f"embeddings.{name}_embedding.weight"] for name in ("token", "position"))
    settings, filler = checkpoint.files[tokens.FILE], checkpoint.files[LIMITS]["pad_token"]
    numbers = {token["content"]: token["id"] for token in settings["added_tokens"]}
    tokeniser = tokens.Tokeniser(settings, len(positions), lower_case=True)
    module = TextTransformer(
        tokeniser, shape, len(words), len(positions), "last", filler=numbers[filler], projected=True
    )
    weights = {"words": words, "positions": positions, **blocks}
    return module, weights | {"norm": checkpoint.layer("final_layer_norm"), "projection": checkpoint.layer("head")}


def _tower(checkpoint: Checkpoint, name: str) -> tuple[Checkpoint, Shape, Tree]:
    config: dict[str, Any] = {**BASE, **BASE_ALSO, **checkpoint.config[f"{name}_config"]}
    checkpoint, shape = checkpoint.within(f"{name}_model"), usual_shape(config)
    return checkpoint, shape, checkpoint.blocks(shape, "encoder.layers", NAMES)
