"""A 95% lower prediction bound on the SQNR of unseen data.

It allows for two things. One is sampling error, by Student's t. The other is clipping that the judged samples are too
few to show. That is measured on the synthetic samples of `evaluation/stress.py`: a *peak*, which is the largest sample
scaled up, and *blends* of two samples each.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import EXACT_DB, ErrorSums

FRESH_SAMPLES = 1000
"""The size of the unseen data that a lower bound is for."""
_RISK = 0.05
_PRIOR_SPREAD = 0.1  # the squared relative spread of one imagined sample, so that a few that agree prove little
_TAIL_SHARE = 1 / 8  # of the peaks, for Hill's estimator
_LEAST_TAIL = 4

# The rest were fitted on random graphs. `benchmarks/promises.py` checks them on other graphs.
_FITTED_SAMPLES = 128  # each graph had so many samples
_FITTED_JUDGED = 16  # and so many of them were judged
_ALLOWANCE_DB = 1.7  # a flat margin where there are blends. Without them it is a third of this
_TAIL_ALLOWANCE_DB = 4.0  # a further margin, times the tail exponent
_BLEND_WEIGHT = 3.8
_PEAK_WEIGHT = 3e-4
_PEAK_LOG_RARITY = 3.0  # the peak stands for a sample that is e ** 3 times rarer than the largest of 128
_HEAVY_EXPONENT = 0.14  # normal data gives a lower tail exponent
_HEAVY_LOG_RARITY = 16.0  # what is added to that logarithm, for the part of the exponent above this
_MOST_GROWTH = 15.0


@dataclass
class StressErrors:
    """A tensor's error on the synthetic samples."""

    tail_exponent: float = 0.0
    """That of the model's inputs."""
    blend_noise: float | None = None
    """The mean noise of a blend, or None where there are no blends."""
    peak_noise: float = 0.0
    """The mean noise of a peak."""


def sqnr_lower_bound(noises: Array, signals: Array, stress: StressErrors | None = None) -> float:
    """The SQNR in dB that unseen data exceeds 19 times in 20. `noises` and `signals` are [samples]."""
    count = len(noises)
    if not count:
        return EXACT_DB
    noise = float(noises.mean())
    signal = float(signals.mean())
    if not math.isfinite(noise) or not signal:
        return ErrorSums(signal=signal, noise=math.inf if noise else 0).sqnr_db

    # A sample's noise may grow with its signal, as in a longer sentence. Only the rest of its variation is chance.
    residuals = noises / (noise or 1) - signals / signal
    log_margin = _sampling_margin(residuals)
    if stress is None:
        noise_bound = noise * math.exp(log_margin)
    else:
        noise_bound = _noise_bound_with_stress(noise, log_margin, stress, count)
    return ErrorSums(signal=signal, noise=noise_bound).sqnr_db


def _sampling_margin(residuals: Array) -> float:
    """The margin for sampling error on the logarithm of the noise, from relative residuals, [samples]."""
    from scipy.special import stdtrit  # slow to import

    count = len(residuals)
    variance = (float(np.square(residuals).sum()) + _PRIOR_SPREAD) / count
    standard_error = math.sqrt(variance * (1 / count + 1 / FRESH_SAMPLES))
    student_t = stdtrit(max(count, 2), 1 - _RISK)
    return student_t * standard_error


def _noise_bound_with_stress(noise: float, log_margin: float, stress: StressErrors, count: int) -> float:
    """An upper bound on the mean noise of a sample, with margins for both sampling error and unseen clipping."""
    scarcity = math.sqrt(_FITTED_JUDGED / count)  # the margins shrink as more samples are judged
    allowance_db = scarcity * _ALLOWANCE_DB / 3
    blend_margin = 0.0
    if stress.blend_noise is not None:
        # Only small samples are blended, and they clip more erratically.
        allowance_db *= 3
        blend_share = min(scarcity, 1)
        blend_margin = blend_share * _BLEND_WEIGHT * max(stress.blend_noise - noise, 0)
        log_margin *= 1 - blend_share / 2  # the blends replace up to half of the margin for sampling error
    allowance_db += _TAIL_ALLOWANCE_DB * min(stress.tail_exponent, 1)

    sampling_margin = noise * math.expm1(log_margin)
    peak_margin = _PEAK_WEIGHT * stress.peak_noise
    margin = math.hypot(sampling_margin, blend_margin, peak_margin)  # independent risks add as squares
    return (noise + margin) * 10 ** (allowance_db / 10)


def tail_exponent(peaks: Array) -> float:
    """Hill's estimator of how heavy the tail of `peaks`, [samples], is.

    It is 0 for bounded values, and 1/3 for Student's t with 3 degrees of freedom.
    """
    largest_first = np.sort(peaks[peaks > 0])[::-1]
    count = len(largest_first)
    tail = max(round(_TAIL_SHARE * count), _LEAST_TAIL)
    if count <= tail:
        return 0.0
    hill = float(np.log(largest_first[:tail] / largest_first[tail]).mean())
    # With few peaks, any tail looks heavy now and then, so the estimate is shrunk towards 0.
    shrinkage = min(count / _FITTED_SAMPLES, 1) ** 0.4
    return hill * shrinkage


def peak_growth(exponent: float, samples: int) -> float:
    """The factor by which unseen data may exceed the largest of so many samples, for a tail with this exponent."""
    log_rarity = _PEAK_LOG_RARITY + math.log(_FITTED_SAMPLES / samples)
    log_growth = exponent * log_rarity
    log_growth += _HEAVY_LOG_RARITY * max(exponent - _HEAVY_EXPONENT, 0)
    log_growth = min(max(log_growth, 0), math.log(_MOST_GROWTH))
    return math.exp(log_growth)
