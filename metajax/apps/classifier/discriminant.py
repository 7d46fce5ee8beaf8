"""Regularised linear discriminants (Friedman 1989), with each group left out in closed form.

    logitₖ(x) = −½ [(x − cₖ)ᵀ (S + λI)⁻¹ (x − cₖ) − t / nₖ]

S is the scatter within classes. A centre cₖ of nₖ examples is noisy, which adds t / nₖ to every squared distance
from it, where t is that of an example from its class's true mean. Leaving a group out takes BᵀB from S, for a B
of few rows, so Woodbury's identity gives the new distances from one eigendecomposition, for every λ.
"""

import numpy as np

from metajax.apps.classifier.support import Linear, Support


def discriminants(support: Support, penalties: np.ndarray) -> Linear:
    """A head for each λ in `penalties`."""
    residuals = support.x - support.centres()[support.y]
    spread, axes = np.linalg.eigh(residuals.T @ residuals)
    support, residuals = support._replace(x=support.x @ axes), residuals @ axes
    centres, inverse = support.centres(), 1 / (spread.clip(0) + penalties[:, None])
    distances, sizes = _held_out(support, centres, residuals, inverse)

    own = np.arange(len(sizes)), support.y[support.asked]
    noise = (distances[:, *own] / (1 + 1 / sizes[own])).sum(1, keepdims=True) / max(1, len(sizes))
    held_out = (noise[..., None] / np.maximum(sizes, 1) - distances) / 2
    bias = (noise / support.counts - inverse @ np.square(centres).T) / 2
    return Linear(axes @ (inverse[..., None] * centres.T), bias, held_out)


def _held_out(
    support: Support, centres: np.ndarray, residuals: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`[λ, asked, classes]` squared distances, and `[asked, classes]` sizes of the classes without each row's group."""
    ways, width = centres.shape
    distances, sizes = [np.zeros((len(inverse), 0, ways))], [np.zeros((0, ways))]
    for fold, moved, left in support.each_fold():
        own = np.unique(support.y[fold.rows])
        removed = np.vstack([residuals[fold.rows], np.sqrt(left[own, None]) * (centres[own] - moved[own])])
        if len(removed) > width:
            removed = np.linalg.qr(removed).R
        offsets = (support.x[fold.asked, None] - moved).reshape(-1, width)
        whitened = inverse[:, None] * removed
        along = whitened @ offsets.T
        correction = along * (np.linalg.inv(np.eye(len(removed)) - whitened @ removed.T) @ along)
        distances.append((inverse @ np.square(offsets).T + correction.sum(1)).reshape(len(inverse), -1, ways))
        sizes.append(np.broadcast_to(left, (len(fold.asked), ways)))
    return np.concatenate(distances, 1), np.concatenate(sizes)
