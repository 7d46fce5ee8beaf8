"""DINOv2 (Oquab et al. 2023), a vision transformer, from the checkpoints of the transformers library."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models.backbones.checkpoint import Checkpoint, Preprocessing


class Block(nn.Module):
    heads: int
    hidden: int
    swiglu: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array, kept: int) -> Array:
        """The first `kept` tokens, after attending to all."""
        width, y = x.shape[-1], nn.LayerNorm(self.epsilon, name="norm1")(x)

        def by_head(name: str, tokens: Array) -> Array:
            return nn.Dense(width, name=name)(tokens).reshape(*tokens.shape[:2], self.heads, -1).swapaxes(1, 2)

        query, key, value = by_head("query", y[:, :kept]), by_head("key", y), by_head("value", y)
        attended = nn.softmax(query * query.shape[-1] ** -0.5 @ key.mT) @ value
        x = x[:, :kept] + nn.Dense(width, name="output")(attended.swapaxes(1, 2).reshape(len(x), kept, width))
        y = nn.Dense(self.hidden, name="expand")(nn.LayerNorm(self.epsilon, name="norm2")(x))
        y = nn.silu(y[..., : self.hidden // 2]) * y[..., self.hidden // 2 :] if self.swiglu else nn.gelu(y, False)
        return x + nn.Dense(width, name="contract")(y)


class DINOv2(nn.Module):
    """The class token after the last norm. The checkpoint's layer scales are folded into the weights."""

    CPU_BATCH = 2  # pictures for each core

    preprocessing: Preprocessing
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int
    swiglu: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        side = self.preprocessing.size // self.patch
        x = self.preprocessing.normalised(x)[:, : side * self.patch, : side * self.patch]
        x = x.reshape(-1, side, self.patch, side, self.patch * 3).swapaxes(2, 3).reshape(len(x), side * side, -1)
        x = jnp.pad(nn.Dense(self.width, name="patches")(x), ((0, 0), (1, 0), (0, 0)))
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])  # the first includes the class token
        for i in range(self.depth):
            block = Block(self.heads, self.hidden, self.swiglu, self.epsilon, name=f"block{i}")
            x = block(x, 1 if i == self.depth - 1 else x.shape[1])
        return nn.LayerNorm(self.epsilon, name="norm")(x[:, 0])


def convert(checkpoint: Checkpoint) -> tuple[DINOv2, Tree]:
    config, arrays, processor = checkpoint.config, checkpoint.arrays, checkpoint.json("preprocessor_config.json")
    if config["hidden_act"] != "gelu":
        raise InputError(f"Only DINOv2 with GELU is supported, not {config['hidden_act']}.")
    arrays = {name.removeprefix("dinov2."): array for name, array in arrays.items()}  # beside a classifier's head
    preprocessing = _preprocessing(processor)

    def dense(name: str, scale: Any = 1) -> Tree:
        return {"kernel": arrays[f"{name}.weight"].T * scale, "bias": arrays[f"{name}.bias"] * scale}

    def norm(name: str) -> Tree:
        return {"scale": arrays[f"{name}.weight"], "bias": arrays[f"{name}.bias"]}

    def block(at: str) -> Tree:
        expand, contract = ("weights_in", "weights_out") if config["use_swiglu_ffn"] else ("fc1", "fc2")
        return {
            **{name: norm(f"{at}.{name}") for name in ("norm1", "norm2")},
            **{name: dense(f"{at}.attention.attention.{name}") for name in ("query", "key", "value")},
            "output": dense(f"{at}.attention.output.dense", arrays[f"{at}.layer_scale1.lambda1"]),
            "expand": dense(f"{at}.mlp.{expand}"),
            "contract": dense(f"{at}.mlp.{contract}", arrays[f"{at}.layer_scale2.lambda1"]),
        }

    width, patch, depth = config["hidden_size"], config["patch_size"], config["num_hidden_layers"]
    first, grid = np.split(arrays["embeddings.position_embeddings"][0], [1])
    resample = _bicubic(round(len(grid) ** 0.5), preprocessing.size // patch)
    projection = "embeddings.patch_embeddings.projection"
    weights = {
        "patches": {
            "kernel": arrays[f"{projection}.weight"].transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": arrays[f"{projection}.bias"],
        },
        "positions": np.vstack([first + arrays["embeddings.cls_token"][0], np.kron(resample, resample) @ grid]),
        **{f"block{i}": block(f"encoder.layer.{i}") for i in range(depth)},
        "norm": norm("layernorm"),
    }
    shape = config["num_attention_heads"], len(weights["block0"]["expand"]["bias"]), config["use_swiglu_ffn"]
    return DINOv2(preprocessing, patch, width, depth, *shape, config["layer_norm_eps"]), weights


def _preprocessing(processor: dict[str, Any]) -> Preprocessing:
    """As the image processors of transformers read their settings, where a step is taken unless it is switched off."""

    def side(size: Any) -> int:
        sides = {*size.values()} if isinstance(size, dict) else {size}
        if len(sides) != 1:
            raise InputError(f"Only square inputs are supported, not {size}.")
        return sides.pop()

    if not processor.get("do_resize", True):
        raise InputError("This checkpoint takes each picture at its own size, which is not supported.")
    crops, normalises = processor.get("do_center_crop", True), processor.get("do_normalize", True)
    resized = side(processor["size"])
    # Pixels arrive from 0 to 1, so any other scale goes into the mean and deviation.
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalises else ([0.0] * 3, [1.0] * 3)
    return Preprocessing(
        resized,
        side(processor["crop_size"]) if crops else resized,
        processor["resample"],
        tuple(value / scale for value in mean),
        tuple(value / scale for value in std),
        stretches=isinstance(processor["size"], dict) and "height" in processor["size"],
        crops=crops,
    )


def _bicubic(old: int, new: int) -> np.ndarray:
    """`[new, old]`: PyTorch's cubic kernel, whose parameter is −0.75 where `jax.image`'s is −0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    shares = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
