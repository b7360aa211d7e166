"""The share of answers that agree with FP32's, with a confidence interval that also learns from near misses.

Misses are rare, so counting them takes many samples: 72 with no miss to prove 95%. But each row of scores also tells
by what factor its error would have to grow, in either direction, to change the top class. That is its *flip factor*.
Flip factors are spread evenly near zero, so the number under 8 predicts how many are under 1.
"""

import math

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.intervals import JACKKNIFE_GROUPS, SCORE_LEVEL, Interval, score_interval

_CUTOFFS = np.array([1.0, 2.0, 4.0, 8.0])  # a near miss is a flip factor under one of these
_ENOUGH_NEAR_MISSES = 24  # with so many, a higher cutoff would add more bias than it removes variance
_ENOUGH_MISSES = 12  # with so many, counting them alone is about as precise
_LEAST_PROBABILITY = 1e-6


class Hits:
    """Each sample's tries, such as its tokens, and the hits among them: those that agree with FP32."""

    def __init__(self) -> None:
        self._hits: list[int] = []
        self._tries: list[int] = []
        self._tries_with_factors = 0
        # For each cutoff: the number of flip factors under it, and the sum of all factors when capped at it.
        self._near_misses = np.zeros(len(_CUTOFFS))
        self._exposures = np.zeros(len(_CUTOFFS))

    def add(self, matches: Array, continues: bool = False, factors: Array | None = None) -> None:
        """Take in one sample, or with `continues` a further step of the last one, which is not independent of it.

        `matches` has a boolean for each try, in any shape, and `factors` has the flip factor of each.
        """
        if not continues or not self._tries:
            self._hits.append(0)
            self._tries.append(0)
        self._hits[-1] += int(np.count_nonzero(matches))
        self._tries[-1] += np.size(matches)
        if factors is not None:
            column = factors.reshape(-1, 1)
            self._near_misses += (column < _CUTOFFS).sum(0)
            self._exposures += np.minimum(column, _CUTOFFS).sum(0)
            self._tries_with_factors += factors.size

    @property
    def samples(self) -> int:
        return len(self._tries)

    @property
    def hits(self) -> int:
        return sum(self._hits)

    @property
    def tries(self) -> int:
        return sum(self._tries)

    @property
    def percent(self) -> float | None:
        return 100 * self.hits / self.tries if self.tries else None

    def interval(self) -> Interval:
        """The share of hits, from 0 to 1, with its 95% interval. There must have been a try."""
        hits = np.array(self._hits)
        tries = np.array(self._tries)

        def share_among(chosen: Array) -> float:
            total = tries[chosen].sum()
            return float(hits[chosen].sum() / total) if total else math.nan

        counted = score_interval(share_among, self.samples, self.tries, JACKKNIFE_GROUPS)
        trials_per_try = counted.trials / self.tries
        effective_misses = trials_per_try * (self.tries - self.hits)
        if self._tries_with_factors < self.tries or effective_misses >= _ENOUGH_MISSES:
            return counted

        ceiling = counted.score
        if counted.score < 1:  # once there is a miss, the bound stays a third of a miss under the score
            ceiling -= 1 / (3 * counted.trials)
        low = min(self._low_by_near_misses(trials_per_try), ceiling)
        return counted._replace(low=max(counted.low, low))

    def _low_by_near_misses(self, trials_per_try: float) -> float:
        """A lower bound on the share of hits, by survival analysis.

        The flip factors are taken as exponential, and right-censored at a cutoff. Their rate is then the near misses
        over the exposure, and its upper bound is the exact one for a Poisson count.
        """
        from scipy.special import gammaincinv  # slow to import

        events = trials_per_try * self._near_misses
        exposures = np.maximum(trials_per_try * self._exposures, 1e-30)
        first_with_enough = int(np.searchsorted(events, _ENOUGH_NEAR_MISSES))
        cutoff = min(first_with_enough, len(_CUTOFFS) - 1)
        rate_bound = gammaincinv(events[cutoff] + 1, SCORE_LEVEL) / exposures[cutoff]
        # Where a few hard samples stand apart from many easy ones, a lower cutoff shows a higher rate.
        rates_seen = (events / exposures)[: cutoff + 1]
        rate = max(rate_bound, rates_seen.max())
        return math.exp(-rate / 2)  # only one of the two directions is the real error's


def flip_factors(want: Array, got: Array) -> Array:
    """For each row of scores, the least factor on its error, of either sign, that changes FP32's top class.

    `want` is FP32's scores and `got` the other model's, both [..., classes]. The result is [...].
    """
    want = want.astype(np.float64)
    got = got.astype(np.float64)
    with np.errstate(all="ignore"):
        if _are_probabilities(want):  # errors add up in the logits
            want = np.log(np.maximum(want, _LEAST_PROBABILITY))
            got = np.log(np.maximum(got, _LEAST_PROBABILITY))
        top_class = want.argmax(-1)[..., None]
        margins = np.take_along_axis(want, top_class, -1) - want
        margin_changes = np.abs(np.take_along_axis(got, top_class, -1) - got - margins)
        never_flips = (margin_changes == 0) | np.isposinf(margins)
        factors = np.where(never_flips, math.inf, margins / margin_changes)
    return np.nan_to_num(factors, nan=0, posinf=math.inf).min(-1)


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.size and scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=1e-2))
