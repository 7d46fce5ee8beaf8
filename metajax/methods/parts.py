"""Learning from parts: a class is which parts of a shared dictionary lie where.

A part dₖ is a small picture. The patch xₚ around place p of the centred drawing is explained by the nearest:

    a(p, k) = ink(p) · softmaxₖ(−β‖xₚ − dₖ‖²)

A class is the mean arrangement a of its examples, and nothing else is learned from them. To compare it with a
query's a′, each region r may move by δ, at a price, as in deformable part models (Felzenszwalb et al. 2010):

    logit = w · Σᵣ logsumexp_δ (γ·cos(e(a) in r, e(a′) in r + δ) − λ‖δ‖²)

e describes a place by its part and the parts around it, and so learns which can stand in for each other. The
dictionary is trained both to classify and to redraw the ink. That characters are made of reusable parts is
Lake, Salakhutdinov and Tenenbaum's (2015) idea; unlike their learner, this one sees no pen strokes.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metajax.core import batches
from metajax.core.errors import InputError, require_at_least
from metajax.core.fields import Count
from metajax.core.learner import Learner
from metajax.core.types import Aux, Episode, Model, Tree
from metajax.methods.metric.heads import Head, squared_distances
from metajax.methods.metric.metric_based import metric_based
from metajax.methods.metric.protonet import prototypes
from metajax.methods.recipe import Method, Task, table
from metajax.models.ops.rewrite import tuned

CANVAS, STRIDE, SIDE = 28, 2, 7  # in pixels: the centred drawing, the gap between places, and a part
SPREAD = 6.3  # in pixels: the ink's standard deviation on the canvas
GRID = CANVAS // STRIDE
REGIONS, REACH = 5, 2  # regions along a side, and how many places one may move
WIDTH, HIDDEN = 16, 32  # of e


class Decomposition(NamedTuple):
    """Drawings as parts. Place `(i, j)` is centred on pixel `(STRIDE·i, STRIDE·j)` of the canvas."""

    canvas: Array  # [n, CANVAS, CANVAS]: the ink, centred and scaled
    ink: Array  # [n, GRID, GRID]: how much lies at each place
    shares: Array  # [n, GRID, GRID, parts]: which part that is; they sum to 1
    errors: Array  # [n, GRID, GRID, parts]: each part's squared distance from the patch there
    dictionary: Array  # [parts, SIDE, SIDE]


def parts(count: int = 48, *, redraw: float = 0.3, ways: int | None = None) -> Learner:
    """Classify line drawings, of any size and with light or dark ink, by the arrangement of `count` parts.

    Args:
        redraw: the weight of the loss that keeps each part like the ink that it stands for.
        ways: as in `metric_based`.
    """
    require_at_least(2, count=count)
    if not redraw >= 0:
        raise InputError(f"redraw must be at least 0, not {redraw}.")

    def arrangement(weights: Tree, x: Array) -> Array:
        found = decompose({"embedding": weights}, x)
        return found.ink[..., None] * found.shares

    head = Head(lambda _, z, labels: prototypes(z, labels), _elastic_match, _init_match, transductive=False)
    learner = metric_based(Model(partial(_init_dictionary, count), arrangement), head, ways=ways)

    def loss(params: Tree, episode: Episode, key: Array) -> tuple[Array, Aux]:
        value, aux = learner.loss(params, episode, key)
        support = batches.checked(episode.support)
        _, ink, shares, errors, _ = decompose(params, support.x)
        ink = batches.zero_padding(ink, support.mask)
        error = (ink[..., None] * shares * errors).sum() / (ink.sum() + 1e-6)
        return value + redraw * error, aux._replace(metrics={**aux.metrics, "redrawing_error": error})

    return learner._replace(loss=loss)


def decompose(params: Tree, x: Any) -> Decomposition:
    """What the dictionary in a `parts` learner's `params` finds in `[n, height, width, channels]` drawings."""
    dictionary, sharpness = params["embedding"]["parts"], jnp.exp(params["embedding"]["log_sharpness"])
    canvas, patches, ink = _places(x)
    errors = squared_distances(patches.reshape(-1, SIDE**2), dictionary.reshape(-1, SIDE**2)).reshape(*ink.shape, -1)
    return Decomposition(canvas, ink, jax.nn.softmax(-sharpness * errors), errors, dictionary)


def _init_dictionary(count: int, key: Array, x: Array) -> Tree:
    """Pieces of real ink. Many parts that start as noise are never the nearest, and stay noise."""
    _, patches, ink = _places(x)
    odds = jnp.square(ink.ravel()) + 1e-9
    pieces = jax.random.choice(key, patches.reshape(-1, SIDE, SIDE), (count,), p=odds / odds.sum())
    return {"parts": pieces, "log_sharpness": jnp.zeros(())}


def _places(x: Any) -> tuple[Array, Array, Array]:
    """The canvases, the patch around each place, and the ink in its middle."""
    if jnp.ndim(x) != 4:
        raise InputError(f"Parts are found in [n, height, width, channels] images, not in shape {jnp.shape(x)}.")
    canvas, half = jax.vmap(_centred)(batches.as_inputs(x)), SIDE // 2
    windows = STRIDE * np.arange(GRID)[:, None] + np.arange(SIDE)
    patches = jnp.pad(canvas, [(0, 0), (half, half), (half, half)])[:, windows][..., windows].swapaxes(2, 3)
    return canvas, patches, patches[..., half - 1 : half + 2, half - 1 : half + 2].mean((-1, -2))


def _centred(image: Array) -> Array:
    """The ink, light on dark, with its centre of mass in the middle of the canvas and a standard spread."""
    grey = image.mean(-1).clip(0, 1)
    ink = jnp.where(grey.mean() > 0.5, 1 - grey, grey)
    centres, variances = [], []
    for profile in (ink.sum(1) + 1e-6, ink.sum(0) + 1e-6):
        pixels = jnp.arange(len(profile)) + 0.5
        centres.append(jnp.average(pixels, weights=profile))
        variances.append(jnp.average(jnp.square(pixels - centres[-1]), weights=profile) + 0.25)
    variance = jnp.stack(variances)
    scale = SPREAD * lax.rsqrt((variance + variance.mean()) / 2)  # a narrow character stays narrower
    shift = CANVAS / 2 - scale * jnp.stack(centres)
    return jax.image.scale_and_translate(ink, (CANVAS, CANVAS), (0, 1), scale, shift, "linear")


def _init_match(key: Array, arrangement_size: int) -> Tree:
    keys = jax.random.split(key, 3)
    return {
        "kinship": jax.random.normal(keys[0], (arrangement_size // GRID**2, WIDTH)),
        "neighbours": jax.random.normal(keys[1], (3, 3, WIDTH, HIDDEN)) / math.sqrt(9 * WIDTH),
        "bias": jnp.zeros(HIDDEN),
        "back": 0.02 * jax.random.normal(keys[2], (HIDDEN, WIDTH)),
        "logs": jnp.array([-0.5, 1.5, -1.5, -1.0]),  # of w, γ, λ, and of what makes two empty regions agree
    }


@tuned
def _described(params: Tree, arrangements: Array) -> Array:
    """e: `[n, GRID, GRID, WIDTH]`."""
    own = arrangements.reshape(len(arrangements), GRID, GRID, -1) @ params["kinship"]
    around = lax.conv_general_dilated(
        own, params["neighbours"], (1, 1), "SAME", rhs_dilation=(2, 2), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return own + jax.nn.gelu(around + params["bias"]) @ params["back"]


def _elastic_match(params: Tree, classes: Array, queries: Array) -> Array:
    weight, scale, spring, blank = jnp.exp(params["logs"])
    moves = np.array(list(np.ndindex(2 * REACH + 1, 2 * REACH + 1)))
    own = _cells(_described(params, classes), moves[:1])[:, 0]
    other = _cells(jnp.pad(_described(params, queries), [(0, 0), (REACH, REACH), (REACH, REACH), (0, 0)]), moves)

    overlap = _by_region(jnp.einsum("pmqd,pcd->pmqc", other, own)) + blank  # [regions, moves, queries, classes]
    own_unit, other_unit = (lax.rsqrt(_by_region(jnp.square(a).sum(-1)) + blank) for a in (own, other))
    cosine = overlap * own_unit[:, None, None] * other_unit[..., None]
    stretch = np.square(moves - REACH).sum(1)[:, None, None]
    return weight * jax.nn.logsumexp(scale * cosine - spring * stretch, 1).sum(0)


def _cells(maps: Array, corners: np.ndarray) -> Array:
    """`[cells, corners, n, 4·WIDTH]`: a GRID of places from each corner on. Cells of 2 by 2 make larger products."""
    side = maps.shape[1] - 1
    squares = jnp.concatenate([maps[:, i : side + i, j : side + j] for i, j in np.ndindex(2, 2)], -1)
    rows, columns = (2 * np.array(list(np.ndindex(GRID // 2, GRID // 2)))[:, None] + corners).transpose(2, 0, 1)
    return squares.transpose(1, 2, 0, 3).reshape(side**2, len(maps), -1)[rows * side + columns]


def _by_region(by_cell: Array) -> Array:
    """Sums over overlapping Gaussian windows."""
    centres = np.linspace(0.75, GRID // 2 - 1.75, REGIONS)[:, None]
    along = np.exp(-0.5 * np.square((np.arange(GRID // 2) - centres) / 0.75))
    return jnp.tensordot(np.kron(along, along).astype(by_cell.dtype), by_cell, 1)


class Parts(Method, frozen=True):
    """Describe a line drawing by which of `width` learned parts lie where."""

    name = "parts"
    title = "Parts"
    fixed_ways = has_network = False
    # Chosen on held-out background alphabets of Omniglot. A folder of drawings is read in colour, like photos.
    defaults = table(
        ("train_ways", "queries", "outer_rate", "tasks_per_step", "steps"),
        characters=(20, 1, 0.015, 1, 2_000),
        photos=(20, 1, 0.015, 1, 2_000),
    )

    width: Count = 48
    norm: Literal["support"] = "support"  # it has no batch statistics, so queries never inform each other

    def learner(self, task: Task) -> Learner:
        return parts(self.width)
