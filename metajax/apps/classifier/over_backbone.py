"""The head over a backbone's embeddings: with the classes' names, from the names alone, or after fine-tuning."""

import logging
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.inputs import Pictures
from metajax.apps.classifier.linear_head import EMBEDDINGS, LinearHead, fit_head
from metajax.apps.classifier.support import Support, dealt, folds_of, unit
from metajax.apps.classifier.texts import Texts
from metajax.apps.classifier.words import Words
from metajax.core.errors import InputError
from metajax.runs.backbones import contrastive

HANDS = 5  # fine-tuning first leaves out one such share of the examples
RESCALINGS = np.exp(np.linspace(-2, 1, 31))  # of a fine-tuned head, which is too sure of the examples that it saw
Reader = Pictures | Texts
log = logging.getLogger(__name__)


class Problem(NamedTuple):
    x: np.ndarray  # as the reader encodes them
    y: np.ndarray
    groups: np.ndarray
    descriptions: list[str]  # of each class, or "" if it has none
    equal_priors: bool
    temperature: float

    def only(self, rows: np.ndarray) -> "Problem":
        return self._replace(x=self.x[rows], y=self.y[rows], groups=self.groups[rows])


def zero_shot(reader: Reader, names: tuple[str, ...], descriptions: list[str]) -> LinearHead:
    if "" in descriptions:
        raise InputError(
            f"The name {names[descriptions.index('')]!r} says nothing. Describe the class, or give examples."
        )
    vectors = unit(reader.network.embed_names(descriptions))
    return LinearHead(vectors.T * reader.network.module.sharpness, np.zeros(len(names)), vectors, True, None)


def frozen(reader: Reader, problem: Problem) -> tuple[Reader, LinearHead, HeldOut]:
    x = reader.inputs(problem.x)
    return reader, *_head(reader, x, problem, _telling_words(reader, x, problem))


def fine_tuned(reader: Reader, problem: Problem) -> tuple[Reader, LinearHead, HeldOut]:
    """Its temperature, thresholds and accuracy come from examples that the adapters had not yet seen."""
    y, backbone = problem.y, reader.network
    words = _telling_words(reader, reader.inputs(problem.x), problem)
    held, folds = _held(problem)
    x, labels = reader.parts(problem.x)[0] if isinstance(reader, Texts) else problem.x, y
    if words and words.are_examples:
        x = np.vstack([x, backbone.preprocessing([each for each in problem.descriptions if each])])
        labels = np.append(y, np.flatnonzero(words.spoken))

    def head_with(factors: dict[str, np.ndarray], problem: Problem) -> tuple[Reader, LinearHead]:
        tuned = reader.changed(backbone.with_factors(factors), backbone=reader.backbone._replace(factors=factors))  # type: ignore[union-attr]
        now = _words(tuned, problem.descriptions) if words and words.are_examples else words
        return tuned, _head(tuned, tuned.inputs(problem.x), problem, now)[0]

    early, final = contrastive.fine_tuned(backbone, x, labels, np.pad(held, (0, len(labels) - len(y))))
    tuned, head = head_with(final, problem)
    if not folds:
        return tuned, head, HeldOut()
    trial_reader, trial = head_with(early, problem.only(~held))
    probabilities, familiarity = trial(trial_reader.inputs(problem.x[held]))
    logits, own = np.log(probabilities.clip(1e-300)), (np.arange(held.sum()), y[held])
    evidence = [log_softmax(scale * logits, 1)[own].sum() - 2 * np.log(scale) ** 2 for scale in RESCALINGS]
    scale = float(softmax(evidence) @ RESCALINGS)
    head = head._replace(weights=scale * head.weights, bias=scale * head.bias, lead_weight=head.lead_weight / scale)
    return tuned, head, HeldOut.of(softmax(scale * logits, 1), y[held], folds, familiarity)


def _held(problem: Problem) -> tuple[np.ndarray, int]:
    """A mask of whole groups, without which each class still has an example, and the number of those groups."""
    y, held, count = problem.y, np.zeros(len(problem.y), bool), 0
    for fold in dealt(Support(problem.x, y, folds_of(y, problem.groups)), HANDS)[0]:
        held[fold.rows] = True
        held[fold.rows] = spared = len(np.unique(y[~held])) == y.max() + 1
        count += bool(spared)
    return held, count


def _head(reader: Reader, x: np.ndarray, problem: Problem, words: Words | None) -> tuple[LinearHead, HeldOut]:
    _, y, groups, _, equal_priors, temperature = problem
    return fit_head(x, y, groups, EMBEDDINGS, equal_priors, temperature, words, x.shape[1] - reader.network.width)


def _words(reader: Reader, descriptions: list[str]) -> Words:
    backbone, spoken = reader.network, np.array(descriptions) != ""
    vectors = np.zeros((len(descriptions), backbone.width))
    vectors[spoken] = unit(backbone.embed_names([each for each in descriptions if each]))
    return Words(vectors, backbone.module.sharpness, backbone.takes == "texts")


def _telling_words(reader: Reader, x: np.ndarray, problem: Problem) -> Words | None:
    if not reader.network.knows_names or sum(map(bool, problem.descriptions)) < 2:
        return None
    words = _words(reader, problem.descriptions)
    telling = words.are_telling(x[:, : reader.network.width], problem.y)
    log.info("class names: %s", "used as evidence" if telling else "not used, as they do not fit the examples")
    return words if telling else None
