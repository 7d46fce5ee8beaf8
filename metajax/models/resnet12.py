"""ResNet-12, as in Meta-Transfer Learning."""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError

LEAK = 0.1


class ResidualBlock(nn.Module):
    """Three times a 3x3 convolution, batch norm and leaky ReLU, plus a 1x1 shortcut; then a 2x2 max-pool."""

    filters: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        y, init = x, nn.initializers.glorot_uniform()
        for i in range(3):
            y = nn.Conv(self.filters, (3, 3), kernel_init=init, name=f"conv{i}")(y)
            y = nn.leaky_relu(nn.BatchNorm(not train, name=f"norm{i}")(y), LEAK)
        return nn.max_pool(y + nn.Conv(self.filters, (1, 1), kernel_init=init, name="shortcut")(x), (2, 2), (2, 2))


class ResNet12(nn.Module):
    """Four `ResidualBlock`s and a spatial mean, over `[n, height, width, channels]` images.

    Attributes:
        outputs: the width of the linear `head`; None leaves it off, which gives an embedding.
        filters: channels in each block.
        dropout: the rate after each block.
    """

    outputs: int | None = None
    filters: Sequence[int] = (64, 128, 256, 512)
    dropout: float = 0.0
    head_init: nn.initializers.Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        if x.ndim != 4 or min(x.shape[1:3]) < 2 ** len(self.filters):
            raise InputError(
                f"ResNet12 takes [n, height, width, channels] images with sides of at least "
                f"{2 ** len(self.filters)}, not an array of shape {x.shape}."
            )
        x = as_inputs(x)
        for i, width in enumerate(self.filters):
            x = nn.Dropout(self.dropout, deterministic=not train)(ResidualBlock(width, name=f"block{i}")(x, train))
        x = x.mean((1, 2))
        return x if self.outputs is None else nn.Dense(self.outputs, kernel_init=self.head_init, name="head")(x)
