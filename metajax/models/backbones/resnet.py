"""ResNet-18 and ResNet-34 (He et al. 2016), from timm's checkpoints."""

import flax.linen as nn
import numpy as np
from jax import Array
from PIL import Image

from metajax.core.types import Tree
from metajax.models.backbones.checkpoint import Checkpoint
from metajax.models.backbones.preprocessing import Preprocessing

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
EPSILON = 1e-5


class ResNet(nn.Module):
    """The mean of the last map. The checkpoint's batch norms are folded into the convolutions."""

    ADAPTED = "layer*"  # the layers that get low-rank adapters
    width = 512
    cpu_batch = 8  # for each core; with fewer pictures, it mostly waits for the weights

    preprocessing: Preprocessing
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def conv(name: str, x: Array, filters: int, window: int, stride: int = 1) -> Array:
            return nn.Conv(filters, (window, window), stride, window // 2, name=name)(x)

        x = conv("stem", self.preprocessing.normalised(x), 64, 7, 2)
        x = nn.relu(nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                at, filters, stride = f"layer{stage + 1}_{block}", 64 << stage, 2 if stage and not block else 1
                y = conv(f"{at}_conv2", nn.relu(conv(f"{at}_conv1", x, filters, 3, stride)), filters, 3)
                x = nn.relu(y + (x if stride == 1 else conv(f"{at}_downsample_0", x, filters, 1, stride)))
        return x.mean((1, 2))


def convert(checkpoint: Checkpoint) -> tuple[ResNet, Tree]:
    arrays, config = checkpoint.arrays, checkpoint.config["pretrained_cfg"]
    size, resample = config["input_size"][-1], Image.Resampling[config["interpolation"].upper()]
    preprocessing = Preprocessing(
        int(size / config["crop_pct"]), size, resample, tuple(config["mean"]), tuple(config["std"]), round_crop=True
    )

    def folded(conv: str) -> Tree:
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = arrays[f"{norm}.weight"] / np.sqrt(arrays[f"{norm}.running_var"] + EPSILON)
        bias = arrays[f"{norm}.bias"] - gain * arrays[f"{norm}.running_mean"]
        return {"kernel": arrays[f"{conv}.weight"].transpose(2, 3, 1, 0) * gain, "bias": bias}

    convolutions = [name.removesuffix(".weight") for name, array in arrays.items() if array.ndim == 4]
    weights = {"stem" if name == "conv1" else name.replace(".", "_"): folded(name) for name in convolutions}
    return ResNet(preprocessing.at_size(checkpoint.size), DEPTHS[checkpoint.config["architecture"]]), weights
