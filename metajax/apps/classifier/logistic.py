"""Logistic regression, with each group left out by one Newton step (Rahnama Rad and Maleki 2020).

Let H be the Hessian of the whole objective, and A = X H⁻¹ Xᵀ over a group's rows, whose own loss has the gradient g
and the curvature W in their logits. Without the group, those logits move by A (I − W A)⁻¹ g. Where H is too large, the
groups are left out a fifth at a time, and the regression is fitted again.
"""

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_softmax, softmax

from metajax.apps.classifier.support import Linear, Support, dealt

MOST_UNKNOWNS = 1_024  # weights, or logits of one group
MOST_PRODUCTS = 10**9  # of rows, inputs and classes, for fitting again
REFITS = 5
BIAS_PENALTY = 1e-3


def is_affordable(support: Support) -> bool:
    largest = max((len(fold.rows) for fold in support.folds), default=0)
    return max(support.x.shape[1] + 1, largest) * len(support.counts) <= MOST_UNKNOWNS


def can_be_refitted(support: Support) -> bool:
    return support.x.size * len(support.counts) <= MOST_PRODUCTS


def logistic(support: Support, penalty: float, importance: np.ndarray) -> Linear:
    """The minimum of Σ importanceᵢ · cross-entropyᵢ + ½ penalty ‖weights‖²."""
    x, ways = np.column_stack([support.x, np.ones(len(support.x))]), len(support.counts)
    labels, width = np.eye(ways)[support.y], x.shape[1]
    penalties = np.append(np.full(width - 1, penalty), BIAS_PENALTY)
    if not is_affordable(support):
        return _refitted(support, x, labels, penalties, importance)
    weights = _minimum(x, labels, penalties, importance, 1e-10)
    logits = x @ weights
    p = softmax(logits, 1)
    root = scipy.linalg.cholesky(_hessian(x, p, importance) + np.diag(np.tile(penalties, ways)), check_finite=False)
    whitening = scipy.linalg.lapack.dtrtri(root)[0].reshape(ways, width, -1).swapaxes(0, 1).reshape(width, -1)

    held_out = [np.zeros((0, ways))]
    for rows, asked in support.folds:
        own = p[rows]
        whitened = (x[rows] @ whitening).reshape(own.size, -1)
        leverage = (whitened @ whitened.T).reshape(len(rows), ways, -1)
        curvature = importance[rows, None, None] * own[..., None] * (np.eye(ways) - own[:, None])
        gradient = (importance[rows, None] * (own - labels[rows])).ravel()
        moved = leverage @ np.linalg.solve(np.eye(own.size) - (curvature @ leverage).reshape(own.size, -1), gradient)
        held_out.append((logits[rows] + moved)[np.searchsorted(rows, asked)])
    return Linear(weights[None, :-1], weights[None, -1], np.concatenate(held_out)[None])


def _minimum(
    x: np.ndarray, labels: np.ndarray, penalties: np.ndarray, importance: np.ndarray, tolerance: float
) -> np.ndarray:
    shape = x.shape[1], labels.shape[1]
    step = (importance @ np.square(x) / shape[1] + penalties)[:, None] ** -0.5  # evens out the curvature

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = step * flat.reshape(shape)
        log_p, shrinking = log_softmax(x @ weights, 1), penalties[:, None] * weights
        gradient = x.T @ (importance[:, None] * (np.exp(log_p) - labels)) + shrinking
        return np.vdot(weights, shrinking) / 2 - importance @ (labels * log_p).sum(1), (step * gradient).ravel()

    first = np.zeros(shape).ravel()
    return step * scipy.optimize.minimize(objective, first, method="L-BFGS-B", jac=True, tol=tolerance).x.reshape(shape)


def _refitted(
    support: Support, x: np.ndarray, labels: np.ndarray, penalties: np.ndarray, importance: np.ndarray
) -> Linear:
    logits = np.zeros(labels.shape)
    for folds in filter(None, dealt(support, REFITS)):
        rows, kept = np.concatenate([fold.rows for fold in folds]), importance.copy()
        kept[rows] = 0
        logits[rows] = x[rows] @ _minimum(x, labels, penalties, kept, 1e-4)
    weights = _minimum(x, labels, penalties, importance, 1e-6)
    return Linear(weights[None, :-1], weights[None, -1], logits[None, support.asked])


def _hessian(x: np.ndarray, p: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Of the cross-entropy, with the weights of each class together."""
    hessian = scipy.linalg.block_diag(*((x.T * importance * column) @ x for column in p.T))
    for at in range(0, len(x), 4_096):
        rows = slice(at, at + 4_096)
        both = np.sqrt(importance[rows, None]) * (p[rows, :, None] * x[rows, None]).reshape(-1, len(hessian))
        hessian -= both.T @ both
    return hessian
