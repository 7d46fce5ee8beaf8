"""Class names as evidence. They count only as far as they tell the user's own examples apart."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from metajax.apps.classifier.support import Linear, Support, unit

SCALES = np.geomspace(1 / 8, 2, 9)  # of the backbone's own sharpness, all as likely
LEAST_ODDS = 2  # by which names must explain the labels better than chance does


class Words(NamedTuple):
    vectors: np.ndarray  # [classes, width]: the directions of the names, and zeros for those that say nothing
    sharpness: float  # the logits for a cosine of 1
    are_examples: bool  # whether they are embedded as the inputs are. A caption lies apart from all pictures

    @property
    def spoken(self) -> np.ndarray:
        return np.linalg.norm(self.vectors, axis=1) > 0

    def head(self, support: Support) -> Linear | None:
        """The names alone, as sharp as the examples bear out. None if they are no better than chance."""
        weights = (self.vectors - self.vectors[self.spoken].mean(0)).T * self.spoken * self.sharpness
        bias = -support.centres().mean(0) @ weights  # or a name that is near everything would win
        logits, own = support.x @ weights + bias, (np.arange(len(support.y)), support.y)
        evidence = np.array([(log_softmax(scale * logits, 1)[own] + np.log(len(bias))).sum() for scale in SCALES])
        if logsumexp(evidence) < np.log(LEAST_ODDS * len(SCALES)):
            return None
        scale = softmax(evidence) @ SCALES
        return Linear(scale * weights[None], scale * bias[None], scale * logits[None, support.asked])

    def are_telling(self, z: np.ndarray, y: np.ndarray) -> bool:
        return self.head(Support(unit(z), y, [])) is not None

    def joined(self, support: Support) -> Support:
        """With each name as one more example, which is never left out."""
        x, y = np.vstack([support.x, self.vectors[self.spoken]]), np.append(support.y, np.flatnonzero(self.spoken))
        return Support(x, y, support.folds)
