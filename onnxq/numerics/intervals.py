"""How sure a figure is: intervals for scores and speed-ups, and a lower bound for SQNR."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import EXACT_DB, ErrorSums

FRESH_SAMPLES = 1000
"""The size of the unseen data that a lower bound is for."""
_RISK = 0.05
SCORE_LEVEL = 1 - _RISK / 2
"""How sure each end of a score's interval is."""
JACKKNIFE_GROUPS = 20
_RESAMPLINGS = 2000
_PRIOR_SPREAD = 0.1  # the squared relative spread of one imagined sample, so that a few that agree prove little
_TAIL_SHARE, _LEAST_TAIL = 1 / 8, 4
# Fitted on random graphs with 128 samples, 16 of them judged. `benchmarks/bounds.py` checks them on other graphs.
_FITTED_SAMPLES, _FITTED_JUDGED = 128, 16
_ALLOWANCE_DB, _TAIL_ALLOWANCE_DB = 1.7, 4.0
_BLEND_WEIGHT, _PEAK_WEIGHT = 3.8, 3e-4
_PEAK_REACH, _HEAVY_REACH, _MOST_GROWTH = 3.0, 16.0, 15.0
_HEAVY_EXPONENT = 0.14  # normal data gives less


@dataclass
class StressErrors:
    """A tensor's error on made-up samples that stand for those which fresh data will bring."""

    tail_exponent: float = 0.0
    blend_noise: float | None = None
    """Of one sample, as is `peak_noise`."""
    peak_noise: float = 0.0


class Interval(NamedTuple):
    """A share from 0 to 1, and the ends of its 95% interval."""

    score: float
    low: float
    high: float
    trials: float
    """The number of independent trials that its samples are worth."""


def score_interval(score_of: Callable[[Array], float], samples: int, units: float, groups: int) -> Interval:
    """A score from 0 to 1, and the ends of its 95% interval.

    `score_of` takes a mask of the samples that count. A jackknife over `groups` of them gives the variance, and so the
    number of independent trials that they are worth, which lies between the samples and the `units` (tokens, boxes)
    in them. The interval is Clopper and Pearson's for that many trials.
    """
    from scipy.special import betaincinv, ndtri, stdtrit  # slow to import

    score = score_of(np.ones(samples, bool))
    groups = min(groups, samples)
    level = SCORE_LEVEL
    group_of = np.random.default_rng(0).permutation(samples) % groups
    partial = np.array([score_of(group_of != group) for group in range(groups if groups > 1 else 0)])
    partial, trials = partial[np.isfinite(partial)], float(samples)
    if len(partial) > 1:
        variance = (len(partial) - 1) * partial.var() * (stdtrit(len(partial) - 1, level) / ndtri(level)) ** 2
        trials = max(score * (1 - score) / variance, trials) if variance > 1e-20 else units
    trials = min(trials, units)
    hits, misses = trials * score, trials * (1 - score)
    low = betaincinv(hits, misses + 1, 1 - level) if hits > 0 else 0
    high = betaincinv(hits + 1, misses, level) if misses > 0 else 1
    return Interval(score, float(low), float(high), trials)


def median_ratio(first: Array, second: Array) -> tuple[float, float, float]:
    """The ratio of two medians, and the ends of its 95% interval, from a bootstrap that keeps the pairs together."""
    drawn = np.random.default_rng(0).integers(len(first), size=(_RESAMPLINGS, len(first)))
    ratio, ratios = np.median(first) / np.median(second), np.median(first[drawn], 1) / np.median(second[drawn], 1)
    low, high = np.quantile(ratios, [_RISK / 2, 1 - _RISK / 2])
    return float(ratio), float(min(low, ratio)), float(max(high, ratio))


def sqnr_lower_bound(noises: Array, signals: Array, stress: StressErrors | None = None) -> float:
    """The SQNR that fresh data exceeds 19 times in 20, from each sample's noise and signal.

    Student's t gives the margin for chance in these samples. `stress` adds the clipping that they are too few to show.
    """
    from scipy.special import stdtrit  # slow to import

    count = len(noises)
    if not count:
        return EXACT_DB
    noise, signal = float(noises.mean()), float(signals.mean())
    if not math.isfinite(noise) or not signal:
        return ErrorSums(signal=signal, noise=math.inf if noise else 0).sqnr_db
    # A sample's noise may grow with its signal, as in a longer sentence. Only the rest is chance.
    spread = (float(np.square(noises / (noise or 1) - signals / signal).sum()) + _PRIOR_SPREAD) / count
    chance = stdtrit(max(count, 2), 1 - _RISK) * math.sqrt(spread * (1 / count + 1 / FRESH_SAMPLES))
    if stress is None:
        return ErrorSums(signal=signal, noise=noise * math.exp(chance)).sqnr_db
    fewness = math.sqrt(_FITTED_JUDGED / count)
    doubt = min(fewness, 1)
    allowance_db, unseen = fewness * _ALLOWANCE_DB / 3, 0.0
    if stress.blend_noise is not None:
        # Small samples clip more erratically. The blends then take over half of the margin for chance.
        allowance_db, chance = 3 * allowance_db, chance * (1 - doubt / 2)
        unseen = doubt * _BLEND_WEIGHT * max(stress.blend_noise - noise, 0)
    # The three risks are independent, so their margins add as squares.
    most = noise + math.hypot(noise * math.expm1(chance), unseen, _PEAK_WEIGHT * stress.peak_noise)
    most *= 10 ** ((allowance_db + _TAIL_ALLOWANCE_DB * min(stress.tail_exponent, 1)) / 10)
    return ErrorSums(signal=signal, noise=most).sqnr_db


def tail_exponent(peaks: Array) -> float:
    """Hill's estimate of how heavy the tail of these peaks is: 0 for bounded ones, and 1/3 for Student's t with 3."""
    ordered = np.sort(peaks[peaks > 0])[::-1]
    tail = max(round(_TAIL_SHARE * len(ordered)), _LEAST_TAIL)
    if len(ordered) <= tail:
        return 0.0
    # Few peaks make any tail look heavy now and then, so the estimate shrinks towards 0.
    return float(np.log(ordered[:tail] / ordered[tail]).mean()) * min(len(ordered) / _FITTED_SAMPLES, 1) ** 0.4


def peak_growth(exponent: float, samples: int) -> float:
    """How far past the largest of this many samples to look, for the rarest that fresh data may hold."""
    logarithm = exponent * (_PEAK_REACH + math.log(_FITTED_SAMPLES / samples))
    logarithm += _HEAVY_REACH * max(exponent - _HEAVY_EXPONENT, 0)
    return math.exp(min(max(logarithm, 0), math.log(_MOST_GROWTH)))
