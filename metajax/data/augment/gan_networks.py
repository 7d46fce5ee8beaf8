"""The two players of the conditional GAN, small enough to train on a CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from metajax.data.augment.transforms import from_centre, warped

KNOTS = 5  # along each side of the grid on which the flow is chosen


class Features(nn.Module):
    """Three strided convolutions and a dense layer."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels, side in ((self.width, 4), (2 * self.width, 3), (4 * self.width, 3)):
            x = nn.leaky_relu(nn.Conv(channels, (side, side), 2, kernel_init=nn.initializers.he_normal())(x), 0.2)
        return nn.leaky_relu(nn.Dense(8 * self.width)(x.reshape(len(x), -1)), 0.2)


class Critic(nn.Module):
    """How real a pair looks, stacked as channels."""

    width: int

    @nn.compact
    def __call__(self, pair: Array) -> Array:
        return nn.Dense(1)(Features(self.width)(pair))[:, 0]


class Artist(nn.Module):
    """From an image and noise, it chooses a smooth flow that moves the strokes, and then retouches the ink.

    Starting from the given strokes, rather than from a blank page, keeps the class from the first step on.
    """

    width: int

    @nn.compact
    def __call__(self, inputs: tuple[Array, Array]) -> Array:
        x, noise = inputs
        small = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
        plan = jnp.hstack([Features(max(1, self.width // 2))(x), noise])
        plan = jnp.hstack([nn.leaky_relu(nn.Dense(8 * self.width)(plan), 0.2), noise])
        knots = nn.Dense(2 * KNOTS**2, kernel_init=small)(plan).reshape(-1, KNOTS, KNOTS, 2)
        linear, shift = jnp.split(nn.Dense(6, kernel_init=small)(plan).reshape(-1, 3, 2), [2], 1)
        flow = jax.image.resize(knots, (*x.shape[:3], 2), "cubic") + shift[:, None]
        flow += 0.1 * jnp.einsum("hwi,nij->nhwj", from_centre(x[0]), linear)
        moved = jax.vmap(warped)(x, flow)
        # Interpolation blurs, which would give the drawing away.
        return (moved + nn.Conv(x.shape[-1], (3, 3), kernel_init=nn.initializers.zeros)(moved)).clip(0, 1)
