"""The vision transformer (Dosovitskiy et al. 2021), and converters for ViT and DINOv2 (Oquab et al. 2023)."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models.backbones.checkpoint import Checkpoint, usual_shape
from metajax.models.backbones.preprocessing import Preprocessing, from_processor
from metajax.models.backbones.transformer import Block, Shape, attention, feed_forward, norm

PROCESSOR = "preprocessor_config.json"
TOKENS_AT_ONCE = 512  # on each core, which fit its cache
ATTENTION = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
ATTENTION["output"] = "attention.output.dense"


class VisionTransformer(nn.Module):
    """The class token after the last norm, or without one, what a learned probe reads from the patches."""

    ADAPTED = "block*"  # the layers that get low-rank adapters

    preprocessing: Preprocessing
    shape: Shape
    patch: int
    class_token: bool = True
    sharpness: float = 0  # if it has captions: the logits that it was trained to give for a cosine of 1

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def cpu_batch(self) -> int:
        return max(2, TOKENS_AT_ONCE // (self.preprocessing.size // self.patch) ** 2)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape, side = self.shape, self.preprocessing.size // self.patch
        x = self.preprocessing.normalised(x)[:, : side * self.patch, : side * self.patch]
        x = x.reshape(-1, side, self.patch, side, self.patch * 3).swapaxes(2, 3).reshape(len(x), side * side, -1)
        x = jnp.pad(nn.Dense(shape.width, name="patches")(x), ((0, 0), (int(self.class_token), 0), (0, 0)))
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])  # the first includes a class token
        for i in range(shape.depth):
            x, _ = Block(shape, name=f"block{i}")(x, kept=1 if self.class_token and i == shape.depth - 1 else None)
        x = norm(shape, "norm")(x)
        return x[:, 0] if self.class_token else Probe(shape, name="probe")(x)


class Probe(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, x: Array) -> Array:
        probe = self.param("token", nn.initializers.normal(0.02), (1, 1, self.shape.width))
        y = attention(self.shape, probe.repeat(len(x), 0), x)[0][:, 0]
        return y + feed_forward(self.shape, norm(self.shape, "norm")(y))


def vit(checkpoint: Checkpoint) -> tuple[VisionTransformer, Tree]:
    checkpoint, shape = checkpoint.within("vit"), usual_shape(checkpoint.config)
    names = {"norm1": "layernorm_before", "norm2": "layernorm_after"}
    names |= {"expand": "intermediate.dense", "contract": "output.dense"}
    return _with_class_token(checkpoint, shape, checkpoint.blocks(shape, "encoder.layer", ATTENTION | names))


def dinov2(checkpoint: Checkpoint) -> tuple[VisionTransformer, Tree]:
    """Its layer scales are folded into the weights."""
    checkpoint, gated = checkpoint.within("dinov2"), checkpoint.config["use_swiglu_ffn"]
    expand, contract = ("mlp.weights_in", "mlp.weights_out") if gated else ("mlp.fc1", "mlp.fc2")
    hidden = len(checkpoint.arrays[f"encoder.layer.0.{expand}.weight"])
    shape = usual_shape(checkpoint.config, hidden=hidden, **{"gated": True, "activation": "silu"} if gated else {})
    names = {"norm1": "norm1", "norm2": "norm2", "expand": expand, "contract": contract}
    blocks = checkpoint.blocks(shape, "encoder.layer", ATTENTION | names)
    for i, block in enumerate(blocks.values()):
        for number, name in ((1, "output"), (2, "contract")):
            scale = checkpoint.arrays[f"encoder.layer.{i}.layer_scale{number}.lambda1"]
            block[name] = {part: weight * scale for part, weight in block[name].items()}
    return _with_class_token(checkpoint, shape, blocks)


def patches(checkpoint: Checkpoint, projection: str, grid: np.ndarray) -> tuple[Preprocessing, int, Tree]:
    """The preprocessing, a patch's side, and the weights that embed patches, with the `grid` of positions resized."""
    preprocessing = from_processor(checkpoint.files[PROCESSOR]).at_size(checkpoint.size)
    kernel = checkpoint.arrays[f"{projection}.weight"]
    width, _, patch, _ = kernel.shape
    if preprocessing.size < patch:
        raise InputError(f"This backbone needs a size of at least {patch}, not {preprocessing.size}.")
    resample = _bicubic(round(len(grid) ** 0.5), preprocessing.size // patch)
    layer = {"kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, width), "bias": checkpoint.arrays[f"{projection}.bias"]}
    return preprocessing, patch, {"patches": layer, "positions": np.kron(resample, resample) @ grid}


def _with_class_token(checkpoint: Checkpoint, shape: Shape, blocks: Tree) -> tuple[VisionTransformer, Tree]:
    first, grid = np.split(checkpoint.arrays["embeddings.position_embeddings"][0], [1])
    preprocessing, patch, weights = patches(checkpoint, "embeddings.patch_embeddings.projection", grid)
    weights["positions"] = np.vstack([first + checkpoint.arrays["embeddings.cls_token"][0], weights["positions"]])
    return VisionTransformer(preprocessing, shape, patch), weights | blocks | {"norm": checkpoint.layer("layernorm")}


def _bicubic(old: int, new: int) -> np.ndarray:
    """`[new, old]`: PyTorch's cubic kernel, whose parameter is −0.75 where `jax.image`'s is −0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    shares = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
