import colorsys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import metajax as mj
from metajax.data import augment
from metajax.data.augment.transforms import warped
from tests.helpers import KEY, assert_close, assert_identical

IMAGE = np.random.default_rng(0).uniform(size=(9, 11, 3)).astype("float32")


def draws(transform, image, count=200):
    return np.asarray(jax.jit(lambda x: augment.variants(transform, KEY, x[None], count))(image))[:, 0]


def test_a_flip_mirrors_its_share_of_images_and_leaves_the_rest():
    drawn = draws(augment.flip(0.25), IMAGE, 1_000)
    mirrored = (drawn == IMAGE[:, ::-1]).all((1, 2, 3))
    assert (drawn[~mirrored] == IMAGE).all()
    assert mirrored.mean() == pytest.approx(0.25, abs=0.05)


def test_crops_are_exactly_the_shifts_within_the_padding():
    shifts = [ndimage.shift(IMAGE, (i, j, 0), order=0, mode="nearest") for i in (-1, 0, 1) for j in (-1, 0, 1)]
    assert {image.tobytes() for image in draws(augment.crop(1), IMAGE)} == {image.tobytes() for image in shifts}


@given(st.integers(0, 2**32 - 1), st.floats(0, 20))
def test_a_warp_agrees_with_scipy(seed, reach):
    flow = np.random.default_rng(seed).uniform(-reach, reach, (9, 11, 2)).astype("float32")
    places = np.indices((9, 11)) + flow.transpose(2, 0, 1)
    expected = [ndimage.map_coordinates(IMAGE[..., channel], places, order=1, mode="nearest") for channel in range(3)]
    assert_close(jax.jit(warped)(IMAGE, flow), np.stack(expected, -1))


@pytest.mark.parametrize(("name", "limit"), {"degrees": 30, "scale": 0.2, "shear": 0.3, "shift": 0.1}.items())
def test_each_part_of_an_affine_warp_fills_its_range_and_moves_nothing_else(name, limit):
    places = np.stack(np.indices((21, 31)), -1).astype("float32") - [10, 15]  # each pixel shows where it was read
    drawn = draws(augment.affine(**{"degrees": 0, "scale": 0, "shear": 0, "shift": 0, name: limit}), places)
    down, across = drawn[:, 11, 15] - drawn[:, 10, 15], drawn[:, 10, 16] - drawn[:, 10, 15]
    found = {
        "degrees": np.degrees(np.arctan2(-across[:, 0], across[:, 1])),
        "scale": np.log(np.hypot(*across.T)),
        "shear": (down * across).sum(1),
        "shift": drawn[:, 10, 15] / [21, 31],
    }
    for part, values in found.items():
        expected = limit if part == name else 0
        assert (values.min(), values.max()) == pytest.approx((-expected, expected), rel=0.1, abs=1e-4), part


def test_hue_jitter_turns_only_the_hue():
    colour = np.array(colorsys.hsv_to_rgb(0.5, 0.6, 0.7), "float32")
    drawn = draws(augment.colour_jitter(0, 0, 0, hue=0.1), np.tile(colour, (2, 2, 1)))
    hue, saturation, value = np.array([colorsys.rgb_to_hsv(*image[0, 0]) for image in drawn]).T
    assert (hue.min(), hue.max()) == pytest.approx((0.4, 0.6), abs=0.01)
    assert_close((saturation, value), (0.6, 0.7))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_chain_takes_pixels_and_stays_in_range(channels):
    pixels = (255 * IMAGE[..., :channels]).astype("uint8")
    drawn = draws(augment.chain(augment.crop(2), augment.colour_jitter(0.5)), pixels, 20)
    assert (drawn.min(), drawn.max(), drawn.dtype) == (0, 1, np.float32)
    assert len(np.unique(drawn, axis=0)) == 20


def test_a_chain_keeps_its_order_and_gives_each_step_a_key():
    assert_identical(augment.chain(lambda key, x: x + 1, lambda key, x: 2 * x)(KEY, 3), 8)
    twice = draws(augment.chain(augment.flip(), augment.flip()), IMAGE)  # with one key, they would cancel
    assert 0.3 < (twice == IMAGE).all((1, 2, 3)).mean() < 0.7


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: augment.flip(2), "probability must be from 0 to 1"),
        (lambda: augment.affine(scale=float("nan")), "scale must be"),
        (lambda: augment.crop(10**9)(KEY, IMAGE), "padding must be from 0 to 9"),
        (lambda: augment.affine()(KEY, jnp.ones(6)), "image, not shape"),
        (lambda: augment.variants(lambda key, x: x[1:], KEY, IMAGE[None], 2), "must keep an example's shape"),
        (lambda: augment.enlarged(mj.protonet(mj.PIXELS), augment.flip(), 10**9), "at most 4096"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(mj.InputError, match=message):
        mistake()
