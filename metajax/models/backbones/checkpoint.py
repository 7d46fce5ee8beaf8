"""What a converter reads: a checkpoint's settings and arrays, which are in PyTorch's layouts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from metajax.core.types import Tree
from metajax.models.backbones.transformer import Shape


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    arrays: dict[str, np.ndarray]
    files: dict[str, Any]  # its JSON files, by name
    size: int | None = None  # that the user wants: a picture's side, or the most tokens of a text

    def within(self, prefix: str) -> "Checkpoint":
        """Without the prefix that a network's names have when it is saved beside a head."""
        return self._replace(arrays={name.removeprefix(f"{prefix}."): array for name, array in self.arrays.items()})

    def layer(self, name: str) -> Tree:
        """A norm or a linear layer, as Flax holds it. The oldest checkpoints call a norm's weights gamma and beta."""
        old = f"{name}.gamma" in self.arrays
        weight, bias = (f"{name}.{part}" for part in (("gamma", "beta") if old else ("weight", "bias")))
        own = {"scale" if self.arrays[weight].ndim == 1 else "kernel": self.arrays[weight].T}
        return own | ({"bias": self.arrays[bias]} if bias in self.arrays else {})

    def blocks(self, shape: Shape, at: str, names: dict[str, str], layer: Callable[[str], Tree] | None = None) -> Tree:
        """`names` has the checkpoint's name for each layer of a `Block`, and block i's begin with `at`.i."""
        layer = layer or self.layer
        return {
            f"block{i}": {ours: layer(f"{at}.{i}.{theirs}") for ours, theirs in names.items()}
            for i in range(shape.depth)
        }


def usual_shape(config: dict[str, Any], **changes: Any) -> Shape:
    """From the names that most configurations of the transformers library use."""
    names = {
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "hidden": "intermediate_size",
        "epsilon": "layer_norm_eps",
        "activation": "hidden_act",
    }
    return Shape(**{ours: config[theirs] for ours, theirs in names.items() if ours not in changes}, **changes).checked()
