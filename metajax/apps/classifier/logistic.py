"""Logistic regression, with each group left out by one Newton step (Rahnama Rad and Maleki 2020).

Let H be the Hessian of the whole objective, and A = X H⁻¹ Xᵀ over a group's rows, whose own loss has the gradient g
and the curvature W in their logits. Without the group, those logits move by A (I − W A)⁻¹ g.
"""

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_softmax, softmax

from metajax.apps.classifier.support import Linear, Support

MOST_UNKNOWNS = 1_024  # weights, or logits of one group
BIAS_PENALTY = 1e-3


def is_affordable(support: Support) -> bool:
    largest = max((len(fold.rows) for fold in support.folds), default=0)
    return max(support.x.shape[1] + 1, largest) * len(support.counts) <= MOST_UNKNOWNS


def logistic(support: Support, penalty: float, importance: np.ndarray) -> Linear:
    """The minimum of Σ importanceᵢ · cross-entropyᵢ + ½ penalty ‖weights‖²."""
    x, ways = np.column_stack([support.x, np.ones(len(support.x))]), len(support.counts)
    labels, width = np.eye(ways)[support.y], x.shape[1]
    penalties = np.append(np.full(width - 1, penalty), BIAS_PENALTY)
    step = (importance @ np.square(x) / ways + penalties)[:, None] ** -0.5  # evens out the curvature

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = step * flat.reshape(width, ways)
        log_p, shrinking = log_softmax(x @ weights, 1), penalties[:, None] * weights
        gradient = x.T @ (importance[:, None] * (np.exp(log_p) - labels)) + shrinking
        return np.vdot(weights, shrinking) / 2 - importance @ (labels * log_p).sum(1), (step * gradient).ravel()

    found = scipy.optimize.minimize(objective, np.zeros(width * ways), method="L-BFGS-B", jac=True, tol=1e-10)
    weights = step * found.x.reshape(width, ways)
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


def _hessian(x: np.ndarray, p: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Of the cross-entropy, with the weights of each class together."""
    hessian = scipy.linalg.block_diag(*((x.T * importance * column) @ x for column in p.T))
    for at in range(0, len(x), 4_096):
        rows = slice(at, at + 4_096)
        both = np.sqrt(importance[rows, None]) * (p[rows, :, None] * x[rows, None]).reshape(-1, len(hessian))
        hessian -= both.T @ both
    return hessian
