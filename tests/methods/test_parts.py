import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

import metajax as mj
from metajax.methods import parts as module
from tests.helpers import KEY, assert_close

LEARNER = mj.parts(6, ways=3)
decompose = jax.jit(module.decompose)


@pytest.fixture(scope="module")
def tasks():
    return mj.data.episodes(mj.data.load("glyphs").train, ways=3)


@pytest.fixture(scope="module")
def episode(tasks):
    return jax.device_get(jax.jit(tasks.sample)(KEY))


@pytest.fixture(scope="module")
def params(episode):
    return jax.device_get(jax.jit(LEARNER.init)(KEY, episode))


def test_an_upright_stroke_and_a_level_one_are_found_where_they_lie():
    letter, dictionary = np.zeros((1, 40, 40, 1), "float32"), np.zeros((2, 7, 7), "float32")
    letter[0, 5:35, 19:22], letter[0, 5:8, 5:36] = 1, 1  # a T
    dictionary[0, :, 2:5], dictionary[1, 2:5, :] = 1, 1
    found = decompose({"embedding": {"parts": dictionary, "log_sharpness": 0.0}}, letter)
    upright, level = (np.argwhere(found.ink[0] * found.shares[0, ..., part] > 0.5) for part in (0, 1))
    assert (set(upright[:, 1]), len(upright) > 5) == ({7}, True)
    assert (level[:, 0].max() < upright[:, 0].min() + 1, np.ptp(level[:, 1]) > 6) == (True, True)


@given(st.integers(0, 20), st.integers(0, 20), st.booleans())
def test_neither_the_place_on_the_page_nor_the_colour_of_the_ink_matters(params, episode, top, left, dark):
    page = np.pad(episode.support.x, [(0, 0), (4 + top, 24 - top), (4 + left, 24 - left), (0, 0)]).repeat(3, -1)
    expected = decompose(params, episode.support.x).canvas
    assert_close(decompose(params, 1 - page if dark else page).canvas, expected, atol=1e-3)


def test_a_drawing_twice_as_large_is_the_same_class(params, episode):
    large = ndimage.zoom(episode.support.x, (1, 2, 2, 1), order=1)
    logits = jax.jit(lambda: LEARNER.predict(LEARNER.adapt(params, episode.support, KEY), large))()
    assert logits.argmax(1).tolist() == episode.support.y.tolist()


def test_the_match_is_its_equation_written_with_loops(params):
    head, arrangements = params["head"], np.random.default_rng(0).exponential(0.1, (2, 14 * 14 * 6)).astype("float32")
    (weight, scale, spring, blank), (own, other) = np.exp(head["logs"]), np.array(module._described(head, arrangements))
    windows = [np.exp(-0.5 * ((np.arange(14) // 2 - centre) / 0.75) ** 2) for centre in np.linspace(0.75, 5.25, 5)]

    def fit(region, move):
        moved = ndimage.shift(other, (-move[0], -move[1], 0), order=0)
        ab, aa, bb = ((region[..., None] * a * b).sum() + blank for a, b in [(own, moved), (own, own), (moved, moved)])
        return scale * ab / np.sqrt(aa * bb) - spring * move @ move

    regions, moves = [np.outer(a, b) for a in windows for b in windows], np.array(list(np.ndindex(5, 5))) - 2
    expected = weight * sum(special.logsumexp([fit(region, move) for move in moves]) for region in regions)
    assert_close(jax.jit(module._elastic_match)(head, arrangements[:1], arrangements[1:])[0, 0], expected)


def test_a_class_is_only_the_mean_arrangement_of_its_examples(params, episode):
    fitted = jax.jit(LEARNER.adapt)(params, mj.Batch(episode.support.x, jnp.array([0, 1, 0])), KEY)
    found = decompose(params, episode.support.x)
    arrangements = (found.ink[..., None] * found.shares).reshape(3, -1)
    assert_close((fitted.params, fitted.summary[:2]), (params, jnp.stack([arrangements[::2].mean(0), arrangements[1]])))


def test_training_makes_the_parts_more_like_the_ink_and_they_can_be_drawn(tasks, episode):
    run = mj.train(LEARNER, tasks, optax.adam(0.03), 60, 1, log_every=10, devices=1)
    assert run.history[-1]["redrawing_error"] < 0.7 * run.history[0]["redrawing_error"]
    figure = mj.plots.parts(run.params, episode.query.x)
    drawings, redrawn = np.array_split(1 - figure.axes[1].images[0].get_array().mean(-1), 2)
    assert np.corrcoef(drawings[:28].ravel(), redrawn.ravel())[0, 1] > 0.6


def test_a_blank_page_is_harmless_and_vectors_are_refused(params):
    assert all(np.isfinite(a).all() for a in decompose(params, np.zeros((1, 28, 28, 1), np.uint8)))
    with pytest.raises(mj.InputError, match="images, not in shape"):
        module.decompose(params, np.zeros((2, 6)))
