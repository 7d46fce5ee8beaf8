"""What a classifier made of its own examples, each with its group left out. Thresholds come from this."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, stdtrit

from metajax.core.errors import InputError


class HeldOut(NamedTuple):
    own: np.ndarray = np.zeros(0)  # the probability that each example's own class was given
    right: np.ndarray = np.zeros(0, bool)
    familiarity: np.ndarray = np.zeros(0)  # empty if the head has none
    groups: int = 0

    @staticmethod
    def of(probabilities: np.ndarray, y: np.ndarray, groups: int, familiarity: np.ndarray) -> "HeldOut":
        return HeldOut(probabilities[np.arange(len(y)), y], probabilities.argmax(1) == y, familiarity, groups)

    def least_familiarity(self, rate: float) -> float | None:
        """What that share of new examples of the known classes will fall below. None without two to judge by."""
        values, count = self.familiarity, len(self.familiarity)
        if count < 2:
            return None
        if rate * (count + 1) >= 1:
            # Harrell and Davis's quantile weighs several values, so one odd example does not set it.
            shares = betainc(rate * (count + 1), (1 - rate) * (count + 1), np.linspace(0, 1, count + 1))
            return float(np.diff(shares) @ np.sort(values))
        # Beyond the least familiar example, Student's prediction interval takes over.
        return min(
            values.min(), values.mean() + stdtrit(count - 1, rate) * values.std(ddof=1) * math.sqrt(1 + 1 / count)
        )

    def least_probability(self, coverage: float) -> float:
        """The classes that reach it include the right one with that probability (Sadinle et al. 2019)."""
        if len(self.own) < (needed := math.ceil(coverage / (1 - coverage) - 1e-9)):
            raise InputError(
                f"A coverage of {coverage:g} takes {needed} examples that can be left out in turn, and this classifier "
                f"had {len(self.own)}. Ask for less, or fit again with more examples."
            )
        return float(np.quantile(self.own, 1 - coverage, method="weibull"))


def accuracy_with_interval(right: np.ndarray, independent: int | None = None) -> dict[str, float]:
    """Wilson's 95% interval. The examples of one group count as one `independent` trial."""
    share, z2 = float(np.mean(right)), 1.96**2 / (independent or len(right))
    centre, half = (share + z2 / 2) / (1 + z2), math.sqrt(z2 * share * (1 - share) + z2**2 / 4) / (1 + z2)
    return {"accuracy": share, "examples": len(right), "low": max(0, centre - half), "high": min(1, centre + half)}
