"""The cosine head over a backbone's embeddings, which `fit` uses if each class has one example."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from metajax.core import losses
from metajax.core.errors import InputError
from metajax.core.learner import Learner
from metajax.core.types import Batch, Tree
from metajax.data.classes import Classes
from metajax.data.samplers.sampling import episodes
from metajax.methods.metric.heads import Head, exact_product, label_matrix, unit
from metajax.methods.metric.metric_based import PIXELS, metric_based
from metajax.methods.metric.protonet import prototypes

KEPT = 0.95  # the share of known classes' examples that pass the threshold


class Calibration(NamedTuple):
    """What turns cosines into probabilities, and into "none of these"."""

    temperature: float  # divides the cosines
    threshold: float | None = None  # an input of lower `familiarity` is none of the classes


# From the calibration rows of experiments/fit.py and texts.py, which see no test example.
CALIBRATED = {
    "facebook/dinov2-small": Calibration(0.0499, 0.151),
    "timm/resnet18.a1_in1k": Calibration(0.0362, 0.603),
    "sentence-transformers/all-MiniLM-L6-v2": Calibration(0.0449, 0.227),
}


def cosine_head(temperature: float, ways: int | None = None) -> Learner:
    """Over embeddings: the logit of class k is cos(x, cₖ) / temperature, with cₖ its mean direction."""
    head = Head(
        fit=lambda _, z, labels: unit(prototypes(unit(z), labels)),
        logits=lambda _, centres, queries: unit(queries) @ centres.T / temperature,
        transductive=False,
    )
    return metric_based(PIXELS, head, ways=ways)


def familiarity(support: Batch, x: Tree, ways: int) -> Array:
    """Each embedding's mean cosine to the examples of its nearest class. Their number does not bias it."""
    labels = label_matrix(support, ways)
    return losses.hide_absent(exact_product(unit(x), prototypes(unit(support.x), labels).T), labels.any(0)).max(1)


def calibrate(validation: Classes, count: int = 500, shots: Sequence[int] = (1, 5)) -> Calibration:
    """The most likely temperature, and the threshold, in `count` 5-way episodes for each number of `shots`.

    Args:
        validation: embeddings of classes like those that will be fitted, but not those themselves.
    """
    if len(validation) < 2 or validation.counts.min() < 2:
        raise InputError("Calibration needs at least two validation classes, each with two pictures or more.")
    ways, most = min(5, len(validation)), int(validation.counts.min()) - 1
    learner = cosine_head(1.0, ways)

    def outcomes(tasks: Tree, key: Array) -> Tree:
        support, query, _ = episode = tasks.sample(key)
        cosines = learner.predict(learner.adapt(learner.init(key, episode), support, key), query.x)
        return cosines, query.y, familiarity(support, query.x, ways)

    keys, run = jax.random.split(jax.random.key(0), count), jax.jit(jax.vmap(outcomes, (None, 0)))
    drawn = [run(episodes(validation, ways, min(each, most)), keys) for each in shots]
    cosines, labels, known = jax.tree.map(lambda *parts: np.concatenate(parts), *drawn)
    candidates = np.geomspace(0.005, 1, 100)
    loss = jax.lax.map(lambda temperature: losses.cross_entropy(cosines / temperature, labels), candidates)
    return Calibration(round(float(candidates[loss.argmin()]), 4), round(float(np.quantile(known, 1 - KEPT)), 3))
