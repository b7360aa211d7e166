"""The share of answers that stay FP32's, with an interval that also learns from near misses.

Misses are rare, so counting them takes many samples: 72 with no miss to prove 95%. But each row of scores also tells
by what factor its error would have to grow, in either direction, to change the top class. These *flip factors* are
spread evenly near zero, so the number under 8 says how many are under 1.
"""

import math

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, SCORE_LEVEL, Interval, score_interval

_REACHES = np.array([1.0, 2.0, 4.0, 8.0])
_ENOUGH_NEAR_MISSES = 24  # with so many, a further reach would add more bias than it takes away chance
_ENOUGH_MISSES = 12  # with so many, the count alone is about as precise


class Hits:
    """Each sample's hits and tries."""

    def __init__(self) -> None:
        self._counts: list[Array] = []
        self._near_misses = np.zeros(len(_REACHES))
        self._exposures = np.zeros(len(_REACHES))
        self._with_factors = 0

    def add(self, matches: Array, continues: bool = False, factors: Array | None = None) -> None:
        """Take in one sample, or with `continues` a further step of the last one, which is not independent of it."""
        counts = np.array([np.count_nonzero(matches), np.size(matches)])
        self._counts.append(counts + self._counts.pop() if continues and self._counts else counts)
        if factors is not None:
            column = factors.reshape(-1, 1)
            self._near_misses += (column < _REACHES).sum(0)
            self._exposures += np.minimum(column, _REACHES).sum(0)
            self._with_factors += factors.size

    @property
    def samples(self) -> int:
        return len(self._counts)

    @property
    def hits(self) -> int:
        return int(sum(counts[0] for counts in self._counts))

    @property
    def tries(self) -> int:
        return int(sum(counts[1] for counts in self._counts))

    @property
    def percent(self) -> float | None:
        return 100 * self.hits / self.tries if self.tries else None

    def interval(self) -> Interval:
        """The share of hits, from 0 to 1. There must have been a try."""
        hits, tries = np.array(self._counts).T

        def share(kept: Array) -> float:
            return float(hits[kept].sum() / total) if (total := tries[kept].sum()) else math.nan

        counted = score_interval(share, self.samples, self.tries, JACKKNIFE_GROUPS)
        weight = counted.trials / self.tries
        if self._with_factors < self.tries or weight * (self.tries - self.hits) >= _ENOUGH_MISSES:
            return counted
        under_the_score = counted.score - (counted.score < 1) / (3 * counted.trials)  # by a third of a miss
        return counted._replace(low=max(counted.low, min(self._low_by_near_misses(weight), under_the_score)))

    def _low_by_near_misses(self, weight: float) -> float:
        """The flip factors are taken for exponential, and censored at a reach. `weight` is the worth of one try."""
        from scipy.special import gammaincinv  # slow to import

        events = weight * self._near_misses
        exposures = np.maximum(weight * self._exposures, 1e-30)
        reach = min(int(np.searchsorted(events, _ENOUGH_NEAR_MISSES)), len(_REACHES) - 1)
        most = gammaincinv(events[reach] + 1, SCORE_LEVEL) / exposures[reach]
        # Where a few hard samples stand apart from many easy ones, a short reach shows a higher rate.
        rate = max(most, (events / exposures)[: reach + 1].max())
        return math.exp(-rate / 2)  # only one of the two directions is the real error's


def flip_factors(want: Array, got: Array) -> Array:
    """For each row of scores, the least factor on its error, of either sign, that changes FP32's top class."""
    want, got = want.astype(np.float64), got.astype(np.float64)
    with np.errstate(all="ignore"):
        if want.size and want.min() >= 0 and np.allclose(want.sum(-1), 1, atol=1e-2):  # errors add up in the logits
            want, got = np.log(np.maximum(want, 1e-6)), np.log(np.maximum(got, 1e-6))
        top = want.argmax(-1)[..., None]
        margins = np.take_along_axis(want, top, -1) - want
        changes = np.abs(np.take_along_axis(got, top, -1) - got - margins)
        factors = np.where((changes == 0) | np.isposinf(margins), math.inf, margins / changes)
    return np.nan_to_num(factors, nan=0, posinf=math.inf).min(-1)
