"""95% confidence intervals for scores and speed-ups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxq.numerics.arrays import Array

_RISK = 0.05
SCORE_LEVEL = 1 - _RISK / 2
"""The one-sided confidence level of each end of an interval."""
JACKKNIFE_GROUPS = 20
_RESAMPLINGS = 2000


class Interval(NamedTuple):
    """A share from 0 to 1, and the ends of its 95% interval."""

    score: float
    low: float
    high: float
    trials: float
    """The effective sample size: the number of independent trials that its samples are worth."""


def score_interval(score_of: Callable[[Array], float], samples: int, units: float, groups: int) -> Interval:
    """A score from 0 to 1, with the Clopper-Pearson interval for its effective sample size.

    `score_of` takes a boolean mask, [samples], and scores those samples. The `units` in one sample, such as tokens or
    boxes, are not independent, so the effective size lies between `samples` and `units`. It follows from the score's
    variance, by a jackknife over `groups` of samples.
    """
    from scipy.special import betaincinv  # slow to import

    score = score_of(np.ones(samples, bool))
    variance = _jackknife_variance(score_of, samples, groups)
    if variance is None:
        trials = float(samples)
    elif variance > 1e-20:
        trials = max(score * (1 - score) / variance, float(samples))
    else:
        trials = units
    trials = min(trials, units)

    hits = trials * score
    misses = trials * (1 - score)
    low = betaincinv(hits, misses + 1, 1 - SCORE_LEVEL) if hits > 0 else 0
    high = betaincinv(hits + 1, misses, SCORE_LEVEL) if misses > 0 else 1
    return Interval(score, float(low), float(high), trials)


def _jackknife_variance(score_of: Callable[[Array], float], samples: int, groups: int) -> float | None:
    """The score's variance, from leaving out one random group of samples at a time. None if they are too few."""
    from scipy.special import ndtri, stdtrit  # slow to import

    groups = min(groups, samples)
    if groups < 2:
        return None
    group_of_sample = np.random.default_rng(0).permutation(samples) % groups
    scores = np.array([score_of(group_of_sample != group) for group in range(groups)])
    scores = scores[np.isfinite(scores)]
    if len(scores) < 2:
        return None
    freedom = len(scores) - 1
    # A variance from few groups is itself uncertain, so it grows as Student's t exceeds the normal quantile.
    inflation = (stdtrit(freedom, SCORE_LEVEL) / ndtri(SCORE_LEVEL)) ** 2
    return freedom * scores.var() * inflation


def median_ratio(first: Array, second: Array) -> tuple[float, float, float]:
    """The ratio of the medians of two arrays of [pairs], and the ends of its 95% interval, by a paired bootstrap."""
    pairs = len(first)
    ratio = np.median(first) / np.median(second)
    drawn = np.random.default_rng(0).integers(pairs, size=(_RESAMPLINGS, pairs))
    resampled_ratios = np.median(first[drawn], 1) / np.median(second[drawn], 1)
    low, high = np.quantile(resampled_ratios, [_RISK / 2, 1 - _RISK / 2])
    return float(ratio), float(min(low, ratio)), float(max(high, ratio))
