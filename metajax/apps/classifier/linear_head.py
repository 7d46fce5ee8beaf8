"""The head that `fit` puts over embeddings or over a table's columns, chosen from the examples themselves.

Its logits blend those of a discriminant, a logistic regression and, over embeddings, the cosine to each class's mean.
Every penalty, blend and temperature is weighted by a prior, and by how likely it makes the left-out examples. So a
few examples move the choice a little, and many decide it. Captions, and a table's columns beside a text, have
heads of their own, whose logits are added in shares that are chosen in the same way.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax
from threadpoolctl import ThreadpoolController

from metajax.apps.classifier.discriminant import discriminants
from metajax.apps.classifier.held_out import HeldOut
from metajax.apps.classifier.logistic import can_be_refitted, is_affordable, logistic
from metajax.apps.classifier.support import MOST_ASKED, Linear, Support, folds_of, unit
from metajax.apps.classifier.words import Words

SHRINKAGES = np.geomspace(0.001, 100, 11)  # penalties, as multiples of the examples' mean scatter along an axis
SHRINKAGE_SPREAD = 2  # the standard deviation of its logarithm
# Of a margin's logarithm, in standard deviations of its prior. The lowest are for classes that hardly differ.
STEPS = np.array([-12, -9, -7, -5.5, *np.linspace(-4, 4, 17)])
SHARES = np.array([0.01, 0.25, 0.5, 0.75, 1])  # of the logits of each of two heads, all as likely
BESIDE_CAPTIONS = 0.25  # the share of the pictures' own head, if none can be left out to choose it
PARTS = 4  # that a blend is made of
FEWEST_FOR_THREADS = 10**6  # numbers. On fewer, NumPy's and SciPy's threads only wait for each other
MOST_LOGITS = 100_000  # of left-out examples, for each candidate
_thread_pools = functools.cache(ThreadpoolController)


class Geometry(NamedTuple):
    """What a vector means, and what to expect before any example is left out."""

    directions: bool  # whether only its direction counts
    limit: float | None  # standard deviations, beyond which an input says no more
    margin: float  # the logits by which a class leads the others at its own centre
    margin_spread: float  # the standard deviation of its logarithm
    shrinkage: float
    penalty: float  # of the logistic regression, as a multiple of a direction's variance, or of a column's
    trust: float  # the log prior odds of the logistic regression alone, against a blend without it


# Chosen on validation classes, and on other tables than those of the published results.
EMBEDDINGS = Geometry(True, None, margin=11, margin_spread=0.45, shrinkage=0.02, penalty=0.015, trust=4)
COLUMNS = Geometry(False, 3, margin=2.2, margin_spread=0.6, shrinkage=1, penalty=0.5, trust=0)
LOGISTIC_MARGIN = 0.7  # the share of a logistic regression's own margin that new rows tend to bear out


class LinearHead(NamedTuple):
    weights: np.ndarray  # [width, classes]
    bias: np.ndarray  # [classes]
    centres: np.ndarray  # [classes, width]
    directions: bool
    limit: float | None
    lead_weight: float = 0  # in the familiarity, of how far the likeliest class leads
    columns: int = 0  # the last inputs, which are a table's columns beside an embedding

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's probabilities, and its familiarity."""
        x, columns = _prepared(x, self.directions, self.limit, self.columns)
        logits = np.hstack([x, columns]) @ self.weights + self.bias if self.columns else x @ self.weights + self.bias
        likeness = _likeness(x, self.centres, self.directions)
        return softmax(logits, 1), likeness + self.lead_weight * _top_above_mean(logits)


def fit_head(
    x: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
    geometry: Geometry,
    equal_priors: bool,
    temperature: float = 0,
    words: Words | None = None,
    columns: int = 0,
) -> tuple[LinearHead, HeldOut]:
    """If no example can be left out, it is as confident as a cosine head of that `temperature`.

    Args:
        words: the classes' names, if they are known to be telling.
        columns: how many of the last inputs are a table's columns beside an embedding.
    """
    x, beside = _prepared(x, geometry.directions, geometry.limit, columns)
    folds = folds_of(y, groups, int(np.clip(MOST_LOGITS / (y.max() + 1), 200, MOST_ASKED)))
    own = Support(x, y, folds)
    support = words.joined(own) if words and words.are_examples else own
    judge, centres = _judge(support, geometry, equal_priors, temperature), support.centres()
    with _thread_pools().limit(limits=1 if x.size < FEWEST_FOR_THREADS else None):
        blend = _blended(judge, geometry)
        if words and not words.are_examples and (captions := words.head(own)):
            first, second = judge.shares_of(blend, captions) if folds else (BESIDE_CAPTIONS, 1)
            blend = Linear(*(first * a + second * b for a, b in zip(blend, captions, strict=True)))
        if columns:
            table = _blended(_judge(Support(beside, y, folds), COLUMNS, equal_priors, 0), COLUMNS)
            first, second = judge.shares_of(blend, table)
            weights = np.concatenate([first * blend.weights, second * table.weights], 1)
            blend = Linear(weights, *(first * a + second * b for a, b in zip(blend[1:], table[1:], strict=True)))
    bias, logits = blend.bias[0] + judge.log_priors, blend.held_out[0] + judge.log_priors
    lead_weight = 0.0
    if geometry.directions and support.folds:  # so that the logits count as much as the cosines
        lead_weight = float(centres.var(0, ddof=1).sum() / _leads(blend, centres)[0])
    likeness = [
        _likeness(x[fold.asked], moved[left > 0], geometry.directions) for fold, moved, left in support.each_fold()
    ]
    familiarity = np.concatenate([[], *likeness]) + lead_weight * _top_above_mean(logits)
    probabilities = softmax(np.where(support.present(), logits, -np.inf), 1)
    head = LinearHead(blend.weights[0], bias, centres, geometry.directions, geometry.limit, lead_weight, columns)
    return head, HeldOut.of(probabilities, y[support.asked], len(support.folds), familiarity)


class _Judge(NamedTuple):
    support: Support
    importance: np.ndarray  # of each example
    margins: np.ndarray  # one for each of `STEPS`

    @property
    def log_priors(self) -> np.ndarray:
        return np.log(np.bincount(self.support.y, self.importance))

    def mean_of(self, heads: Linear, belief: np.ndarray, scales: np.ndarray) -> Linear:
        """The posterior mean of heads with a margin of 1 and the log prior `belief`, each times the margin's scale."""
        evidence = self._evidence(self.margins[:, None, None] * logits for logits in heads.held_out)
        posterior = belief[:, None] - STEPS**2 / 2 + evidence.sum(-1)
        shares = softmax(posterior) @ scales
        blind = scales @ softmax(posterior[..., None] - evidence, (0, 1))  # an example has no say in its own judge
        held_out = (blind[..., None] * heads.held_out).sum(0, keepdims=True)
        return Linear(np.tensordot(shares, heads.weights, 1)[None], (shares @ heads.bias)[None], held_out)

    def shares_of(self, first: Linear, second: Linear) -> tuple[float, float]:
        """The posterior mean of each one's share in their sum."""
        sums = (share * first.held_out + SHARES[:, None, None] * second.held_out for share in SHARES)
        posterior = softmax(self._evidence(sums).sum(-1))
        return posterior.sum(1) @ SHARES, posterior.sum(0) @ SHARES

    def _evidence(self, candidates: Iterable[np.ndarray]) -> np.ndarray:
        """The weighted log likelihood of each left-out example, under each of several stacks of logits."""
        asked, priors = self.support.asked, np.where(self.support.present(), self.log_priors, -np.inf)
        own = np.arange(len(asked)), self.support.y[asked]
        return self.importance[asked] * np.stack([log_softmax(logits + priors, -1)[:, *own] for logits in candidates])


def _judge(support: Support, geometry: Geometry, equal_priors: bool, temperature: float) -> _Judge:
    centres, counts, margin = support.centres(), support.counts, geometry.margin
    if geometry.directions:  # classes that point the same way are told apart less surely
        margin *= np.sqrt(2 * unit(centres).var(0, ddof=1).sum())
    margins = margin * np.exp(geometry.margin_spread * STEPS)
    if temperature and not support.folds:
        margins[:] = _leads(_cosine(support), centres)[0] / temperature
    return _Judge(support, (counts.mean() / counts if equal_priors else np.ones(len(counts)))[support.y], margins)


def _blended(judge: _Judge, geometry: Geometry) -> Linear:
    support, centres = judge.support, judge.support.centres()
    # The examples span no more axes than their number, so a wide table costs little.
    mean = support.x.mean(0)
    _, lengths, axes = np.linalg.svd(support.x - mean, full_matrices=False)
    axes = axes[: max(1, (lengths > 1e-6 * lengths[0]).sum())].T
    spanned, scatter = support._replace(x=(support.x - mean) @ axes), np.square(lengths).sum() / axes.shape[1] or 1

    def in_own_axes(heads: Linear) -> Linear:
        return Linear(weights := axes @ heads.weights, heads.bias - mean @ weights, heads.held_out)

    def with_margin_of_1(heads: Linear) -> Linear:
        leads = _leads(heads, centres)
        return Linear(
            heads.weights / leads[:, None, None], heads.bias / leads[:, None], heads.held_out / leads[:, None, None]
        )

    belief = -np.square(np.log(SHRINKAGES / geometry.shrinkage) / SHRINKAGE_SPREAD) / 2
    shrunk = with_margin_of_1(in_own_axes(discriminants(spanned, scatter * SHRINKAGES)))
    parts = [judge.mean_of(shrunk, belief, np.ones(len(STEPS)))]
    parts += [with_margin_of_1(_cosine(support))] if geometry.directions else []
    if has_logistic := is_affordable(spanned) or (geometry.directions and can_be_refitted(spanned)):
        variance = support.x.var(0).sum() if geometry.directions else support.x.var(0).mean()
        heads = in_own_axes(logistic(spanned, geometry.penalty * variance or 1, judge.importance))
        heads = heads._replace(bias=heads.bias - judge.log_priors, held_out=heads.held_out - judge.log_priors)
        parts.append(with_margin_of_1(heads))
        if not geometry.directions:  # on standardised columns its own margin is a fair guess, so meet it halfway
            guess = LOGISTIC_MARGIN * _leads(heads, centres)[0]
            judge = judge._replace(margins=judge.margins * np.sqrt(guess / geometry.margin))
    blends = np.array([c for c in itertools.product(range(PARTS + 1), repeat=len(parts)) if sum(c) == PARTS]) / PARTS
    heads = Linear(*(np.tensordot(blends, np.concatenate(each), 1) for each in zip(*parts, strict=True)))
    return judge.mean_of(heads, geometry.trust * blends[:, -1] * has_logistic, judge.margins)


def _cosine(support: Support) -> Linear:
    ways = len(support.counts)
    held_out = [support.x[fold.asked] @ unit(centres).T for fold, centres, _ in support.each_fold()]
    return Linear(
        unit(support.centres()).T[None], np.zeros((1, ways)), np.vstack([np.zeros((0, ways)), *held_out])[None]
    )


def _leads(heads: Linear, centres: np.ndarray) -> np.ndarray:
    """For each head, the mean of the logits by which a class leads the others at its own centre."""
    spread = (centres - centres.mean(0)).T
    return ((heads.weights[:, : len(spread)] * spread).sum((1, 2)) / (len(centres) - 1)).clip(1e-6)


def _prepared(x: np.ndarray, directions: bool, limit: float | None, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, and apart from them those last `columns`."""
    x, beside = np.split(np.asarray(x, np.float64), [x.shape[1] - columns], 1)
    return unit(x) if directions else _clipped(x, limit), _clipped(beside, COLUMNS.limit)


def _clipped(x: np.ndarray, limit: float | None) -> np.ndarray:
    return x.clip(-limit, limit) if limit else x


def _top_above_mean(logits: np.ndarray) -> np.ndarray:
    return logits.max(1) - logits.mean(1)


def _likeness(x: np.ndarray, centres: np.ndarray, directions: bool) -> np.ndarray:
    """The mean cosine to the nearest class's examples, or else 1 / (1 + the mean squared offset from its centre)."""
    if directions:
        return (x @ centres.T).max(1)
    distances = np.square(x).sum(1) + (np.square(centres).sum(1) - 2 * x @ centres.T).min(1)
    return 1 / (1 + distances.clip(0) / x.shape[1])
