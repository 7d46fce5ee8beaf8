"""Conv4, the four-block network of most few-shot papers."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn.initializers import Initializer

from metajax.core.batches import as_column, as_inputs
from metajax.core.errors import InputError
from metajax.core.structure import KERNEL
from metajax.models.ops.conv import FEW_CHANNELS, on_cpu, on_gpu
from metajax.models.ops.first_block import normalised_conv
from metajax.models.statistics import moments


class ConvBlock(nn.Module):
    """3x3 convolution, batch norm, ReLU, and halving by a 2x2 max-pool or a stride.

    Batch statistics are measured, and stored, when `batch_stats` is mutable; otherwise they are read from it.
    A learner instead passes `statistics(mean, variance)`, which gives those to use.
    """

    filters: int
    pool: bool = True
    pool_padding: str = "VALID"
    norm_scale: bool = True
    epsilon: float = 1e-5
    kernel_init: Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None, statistics: Callable[..., Any] | None = None) -> Array:
        kernel = self.param("kernel", self.kernel_init, (3, 3, x.shape[-1], self.filters))
        scale = self.param("scale", nn.initializers.ones, (self.filters,)) if self.norm_scale else 1.0
        shift = self.param("shift", nn.initializers.zeros, (self.filters,))
        x, kernel = nn.dtypes.promote_dtype(x, kernel)

        def affine(mean: Array, variance: Array) -> tuple[Array, Array]:
            """The norm as y·gain + offset, given the batch's own moments."""
            mean, variance = (statistics or self._stored)(mean, variance)
            gain = scale * lax.rsqrt(variance + self.epsilon)
            return gain, shift - mean * gain

        even = x.shape[1] % 2 == x.shape[2] % 2 == 0
        if (on_cpu() or on_gpu()) and x.shape[-1] < FEW_CHANNELS and (even or not self.pool):
            return normalised_conv(x, checkpoint_name(kernel, KERNEL), affine, mask, self.pool)

        # With the scale's sign moved into the kernel, the norm is increasing. It then commutes with the
        # pool, and can run after it on a quarter of the data.
        sign, strides = (jnp.where(scale < 0, -1, 1), (1, 1)) if self.pool else (1, (2, 2))
        y = lax.conv_general_dilated(x, kernel * sign, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        mean, variance = moments(y, None if mask is None else as_column(mask, y.ndim))
        gain, offset = affine(mean * sign, variance)
        y = nn.max_pool(y, (2, 2), (2, 2), self.pool_padding) if self.pool else y
        return nn.relu(y * (gain * sign) + offset)

    @nn.nowrap
    def _stored(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        if self.is_mutable_collection("batch_stats"):
            self.put_variable("batch_stats", "mean", mean)
            self.put_variable("batch_stats", "var", variance)
        return self.get_variable("batch_stats", "mean"), self.get_variable("batch_stats", "var")


class Conv4(nn.Module):
    """Four `ConvBlock`s and a linear head, over `[n, height, width, channels]` images.

    Attributes:
        outputs: the width of the linear `head`; None leaves it off, which gives an embedding.
        filters: channels in every block, or in each.
        pool: halve by max-pooling; otherwise by a stride of 2.
        pool_padding: "VALID" rounds odd sizes down, and "SAME" (Reptile's) up.
        spatial_mean: average the last map (MAML's Omniglot network) rather than flatten it.
        hidden: widths of ReLU layers before the head.
        norm_scale: whether batch norm has a scale as well as a shift.
        dropout: the rate after each block.
    """

    outputs: int | None = None
    filters: int | Sequence[int] = 64
    pool: bool = True
    pool_padding: str = "VALID"
    spatial_mean: bool = False
    hidden: Sequence[int] = ()
    norm_scale: bool = True
    epsilon: float = 1e-5
    dropout: float = 0.0
    kernel_init: Initializer = nn.initializers.glorot_uniform()
    head_init: Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        widths = (self.filters,) * 4 if isinstance(self.filters, int) else self.filters
        smallest = 2 ** len(widths) if self.pool and self.pool_padding == "VALID" else 1
        if x.ndim != 4 or min(x.shape[1:3]) < smallest:
            raise InputError(
                f"Conv4 takes [n, height, width, channels] images with sides of at least {smallest}, "
                f"not an array of shape {x.shape}."
            )
        x = as_inputs(x)
        for i, width in enumerate(widths):
            options = (self.pool, self.pool_padding, self.norm_scale, self.epsilon, self.kernel_init)
            x = ConvBlock(width, *options, name=f"block{i}")(x)
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        x = x.mean((1, 2)) if self.spatial_mean else x.reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = nn.relu(nn.Dense(width, kernel_init=self.kernel_init, name=f"dense{i}")(x))
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, kernel_init=self.head_init, name="head")(x)
