"""Converters for causal language models. The weights have an `output` matrix, unless that is the `words`."""

from typing import Any

import numpy as np

from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models.backbones import tokens
from metajax.models.backbones.checkpoint import Checkpoint, usual_shape
from metajax.models.backbones.text import TextTransformer
from metajax.models.backbones.transformer import Shape


def gpt2(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    """Radford et al. 2019. Its matrices are stored transposed, and queries, keys and values side by side."""
    checkpoint, config = checkpoint.within("transformer"), checkpoint.config
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        raise InputError("Only a GPT-2 with the usual scale of attention is supported.")
    width, hidden = checkpoint.arrays["h.0.mlp.c_fc.weight"].shape
    sizes = width, config["n_layer"], config["n_head"], hidden
    shape = Shape(*sizes, config["layer_norm_epsilon"], config["activation_function"]).checked()

    def layer(name: str) -> Tree:
        return {part: weight.T for part, weight in checkpoint.layer(name).items()}

    names = {"norm1": "ln_1", "norm2": "ln_2", "expand": "mlp.c_fc", "contract": "mlp.c_proj"}
    blocks = checkpoint.blocks(shape, "h", names | {"all": "attn.c_attn", "output": "attn.c_proj"}, layer)
    for block in blocks.values():
        together = block.pop("all")
        for i, name in enumerate(("query", "key", "value")):
            block[name] = {part: np.split(weight, 3, -1)[i] for part, weight in together.items()}
    words, positions = checkpoint.arrays["wte.weight"], checkpoint.arrays["wpe.weight"]
    weights = {"words": words, "positions": positions, "norm": checkpoint.layer("ln_f"), **blocks}
    return _causal(checkpoint, shape, len(positions), weights, config.get("tie_word_embeddings", True))


def llama(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    """Touvron et al. 2023, and models of the same shape, such as SmolLM2."""
    checkpoint, config = checkpoint.within("model"), checkpoint.config
    size = config["hidden_size"] // config["num_attention_heads"]
    if config.get("attention_bias") or config.get("mlp_bias") or (config.get("head_dim") or size) != size:
        raise InputError("Only a Llama without biases, whose heads together are as wide as its states, is supported.")
    sizes = {"hidden": 2 * config["intermediate_size"], "key_heads": config.get("num_key_value_heads") or 0}
    kinds = {"gated": True, "rms": True, "bias": False, "frequencies": _frequencies(config, size)}
    shape = usual_shape(config, epsilon=config["rms_norm_eps"], **sizes, **kinds)
    names = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")}
    names |= {"norm1": "input_layernorm", "norm2": "post_attention_layernorm", "contract": "mlp.down_proj"}
    blocks = checkpoint.blocks(shape, "layers", names | {"gate": "mlp.gate_proj", "up": "mlp.up_proj"})
    for block in blocks.values():
        block["expand"] = {"kernel": np.hstack([block.pop(name)["kernel"] for name in ("gate", "up")])}
    weights = {"words": checkpoint.arrays["embed_tokens.weight"], "norm": checkpoint.layer("norm"), **blocks}
    tied = config.get("tie_word_embeddings", False)
    return _causal(checkpoint, shape, config["max_position_embeddings"], weights, tied)


def _frequencies(config: dict[str, Any], size: int) -> tuple[float, ...]:
    """Llama 3 slows the rotations whose period is long beside the context that it was first trained on."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    frequencies = rope.get("rope_theta", config.get("rope_theta", 1e4)) ** (-np.arange(0, size, 2) / size)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, limits, (1 / rope["factor"], 1))
    elif kind != "default":
        raise InputError(f"Rotary positions of the kind {kind} are not supported.")
    return tuple(frequencies.tolist())


def _causal(
    checkpoint: Checkpoint, shape: Shape, context: int, weights: Tree, tied: bool
) -> tuple[TextTransformer, Tree]:
    size = tokens.size_within(context, tokens.LONGEST, checkpoint.size)
    tokeniser = tokens.Tokeniser(checkpoint.files[tokens.FILE], size)
    module = TextTransformer(tokeniser, shape, len(weights["words"]), context, causal=True)
    return module, weights if tied else weights | {"output": checkpoint.arrays["lm_head.weight"]}
