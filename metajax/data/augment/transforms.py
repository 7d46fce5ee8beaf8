"""Transforms by rule, of one `[height, width, channels]` image with values from 0 to 1."""

import math

import dm_pix
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

from metajax.core.batches import as_inputs
from metajax.core.errors import InputError, require_at_least
from metajax.data.augment.apply import Transform


def chain(*transforms: Transform) -> Transform:
    """One after another."""

    def transform(key: Array, x: Array) -> Array:
        for step, step_key in zip(transforms, jax.random.split(key, len(transforms)), strict=True):
            x = step(step_key, x)
        return x

    return transform


def flip(probability: float = 0.5) -> Transform:
    """Mirror left and right. It suits photographs, but turns a character into another."""
    _require_within(1, probability=probability)
    return lambda key, x: dm_pix.random_flip_left_right(key, as_image(x), probability=probability)


def crop(padding: int = 4) -> Transform:
    """Extend the edges by `padding` pixels, and cut out a piece of the original size."""
    require_at_least(0, padding=padding)

    def transform(key: Array, x: Array) -> Array:
        x = as_image(x)
        _require_within(min(x.shape[:2]), padding=padding)
        return dm_pix.random_crop(key, jnp.pad(x, [(padding, padding)] * 2 + [(0, 0)], "edge"), x.shape)

    return transform


def affine(degrees: float = 10.0, scale: float = 0.15, shear: float = 0.15, shift: float = 0.05) -> Transform:
    """Turn, stretch each axis, shear and move about the centre. Each is uniform up to its limit, either way.

    Args:
        scale: the logarithm of the stretch.
        shift: a share of the side.
    """
    _require_within(180, degrees=degrees)
    _require_within(1, scale=scale, shear=shear, shift=shift)
    limits = [math.radians(degrees), shear, scale, scale, shift, shift]

    def transform(key: Array, x: Array) -> Array:
        x = as_image(x)
        draws = jnp.array(limits) * jax.random.uniform(key, (6,), minval=-1)
        cos, sin, sides = jnp.cos(draws[0]), jnp.sin(draws[0]), jnp.array(x.shape[:2])
        matrix = jnp.array([[cos, -sin], [sin, cos]]) @ jnp.array([[1, 0], [draws[1], 1]]) * jnp.exp(draws[2:4])
        return warped(x, from_centre(x) @ (matrix - jnp.eye(2)).T + draws[4:] * sides)

    return transform


def colour_jitter(
    brightness: float = 0.1, contrast: float = 0.3, saturation: float = 0.3, hue: float = 0.03
) -> Transform:
    """Add to the brightness and hue, and scale the contrast and saturation. A grey image has only two of them."""
    _require_within(1, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)

    def transform(key: Array, x: Array) -> Array:
        x, keys = as_image(x), jax.random.split(key, 4)
        if x.shape[-1] == 3:
            x = dm_pix.random_saturation(keys[0], x, 1 - saturation, 1 + saturation)
            x = dm_pix.random_hue(keys[1], x, hue)
        x = dm_pix.random_contrast(keys[2], x, 1 - contrast, 1 + contrast)
        return dm_pix.random_brightness(keys[3], x, brightness).clip(0, 1)

    return transform


def as_image(x: Array) -> Array:
    if jnp.ndim(x) != 3:
        raise InputError(f"This transform takes one [height, width, channels] image, not shape {jnp.shape(x)}.")
    return jnp.asarray(as_inputs(x))


def from_centre(image: Array) -> Array:
    """`[height, width, 2]`: each pixel's row and column, counted from the middle."""
    return jnp.stack(jnp.indices(image.shape[:2]), -1) - (jnp.array(image.shape[:2]) - 1) / 2


def warped(image: Array, flow: Array) -> Array:
    """Each pixel is read from `flow[row, column]` away, bilinearly. The edges extend outwards."""
    places = list(jnp.indices(image.shape[:2]) + jnp.moveaxis(flow, -1, 0))
    return jax.vmap(lambda channel: map_coordinates(channel, places, 1, "nearest"), -1, -1)(image)


def _require_within(most: float, **amounts: float) -> None:
    for name, amount in amounts.items():
        if not 0 <= amount <= most:
            raise InputError(f"{name} must be from 0 to {most}, not {amount}.")
