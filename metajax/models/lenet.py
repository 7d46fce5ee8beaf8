"""LeNet-5 (LeCun et al. 1998)."""

from collections.abc import Callable
from typing import Literal

import flax.linen as nn
from jax import Array
from jax.nn.initializers import Initializer

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError


class LeNet(nn.Module):
    """Two 5x5 convolutions and three dense layers, for pictures of about 28 pixels.

    The defaults are the ReLUs and max-pools of later papers. The original has `activation=nn.tanh, pool="mean"`.
    """

    outputs: int = 10
    activation: Callable[[Array], Array] = nn.relu
    pool: Literal["max", "mean"] = "max"
    kernel_init: Initializer = nn.initializers.glorot_normal()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.pool not in ("max", "mean"):
            raise InputError(f'pool must be "max" or "mean", not {self.pool!r}.')
        x = as_inputs(x)
        for i, (filters, padding) in enumerate([(6, "SAME"), (16, "VALID")]):
            x = nn.Conv(filters, (5, 5), padding=padding, kernel_init=self.kernel_init, name=f"conv{i}")(x)
            x = self.activation(nn.max_pool(x, (2, 2), (2, 2)) if self.pool == "max" else _mean_pool(x))
        x = x.reshape(len(x), -1)
        for i, width in enumerate([120, 84]):
            x = self.activation(nn.Dense(width, kernel_init=self.kernel_init, name=f"dense{i}")(x))
        return nn.Dense(self.outputs, kernel_init=self.kernel_init, name="head")(x)


def _mean_pool(x: Array) -> Array:
    count, height, width, channels = x.shape
    tiles = x[:, : height // 2 * 2, : width // 2 * 2].reshape(count, height // 2, 2, width // 2, 2, channels)
    return tiles.mean((2, 4))
