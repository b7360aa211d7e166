"""Entropy calibration: the threshold whose levels lose the least information, by TensorRT's method or TVM's."""

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.histogram import Histogram

BINS = 2048
_TVM_HALF_BINS, _TVM_LEVELS, _TVM_SMOOTHING = 4000, 255, 1e-4
_NEIGHBOURS = 8
_SPIKE_RATIO = 2


def kl_threshold(histogram: Histogram, levels: int = 128) -> float:
    """The threshold by TensorRT's method: 2,048 bins of magnitude, and the last minimum of the divergence."""
    counts = _whole_counts(histogram, np.linspace(0, histogram.amax, BINS + 1))
    counts[0] = counts[1]
    divergences = _divergences(_without_spikes(counts), levels)
    last_minimum = BINS - int(np.argmin(divergences[::-1]))
    return histogram.amax * last_minimum / BINS


def tvm_kl_threshold(histogram: Histogram) -> float:
    """The threshold by TVM's method.

    8001 signed bins and 255 levels. Histograms hold magnitudes, so where both signs occur each gets half.
    """
    limits = np.append(0, np.arange(_TVM_HALF_BINS + 1) + 0.5) * histogram.amax / (_TVM_HALF_BINS + 0.5)
    half = _without_spikes(_whole_counts(histogram, limits))
    share = 0.5 if histogram.low < 0 < histogram.high else 0.0
    counts = np.concatenate([np.floor(half[:0:-1] * share), half[:1], np.ceil(half[1:] * (1 - share))])
    reaches = np.arange(_TVM_LEVELS // 2, _TVM_HALF_BINS + 1)
    divergences = np.concatenate([_tvm_divergences(counts, some) for some in np.array_split(reaches, 8)])
    return float(limits[reaches[np.argmin(divergences)] + 1])


def _tvm_divergences(counts: Array, reaches: Array) -> Array:
    """For each number of bins kept on either side of the middle one. Empty bins of P and Q get a small count."""
    mass, filled, entropy = (np.append(0, np.cumsum(x)) for x in (counts, counts > 0, _times_log(counts, counts)))
    first, end = _TVM_HALF_BINS - reaches, _TVM_HALF_BINS + reaches + 1
    bounds = first[:, None] + ((end - first) // _TVM_LEVELS)[:, None] * np.arange(_TVM_LEVELS + 1)
    bounds[:, -1] = end  # the last level takes the bins that are left over
    level_mass = np.diff(mass[bounds])
    density = level_mass / np.maximum(np.diff(filled[bounds]), 1)
    own, cross = entropy[end] - entropy[first], _times_log(level_mass, density).sum(1)
    for edge, clipped, level in ((first, mass[first], 0), (end - 1, mass[-1] - mass[end], -1)):
        own += _times_log(counts[edge] + clipped, counts[edge] + clipped) - _times_log(counts[edge], counts[edge])
        cross += _times_log(clipped, np.maximum(density[:, level], _TVM_SMOOTHING))
    total = max(mass[-1], 1)
    return (own - cross) / total + np.log(np.maximum(mass[end] - mass[first], 1) / total)


def _times_log(weight: Array, value: Array) -> Array:
    return weight * np.log(np.where(value > 0, value, 1))


def _whole_counts(histogram: Histogram, limits: Array) -> Array:
    """The counts between `limits`. A lone outlier stays in one bin, as the search depends on which are empty."""
    below = np.append(0, np.cumsum(histogram.counts))
    shared = np.rint(np.interp(limits, histogram.edges, below))
    shared[-2:] = min(shared[-2], below[-1] - 1), below[-1]  # the largest value is in the last bin by definition
    return np.diff(np.minimum.accumulate(shared[:-1][::-1])[::-1], append=shared[-1])


def _without_spikes(counts: Array) -> Array:
    """Level the bins that one repeated value fills, such as a constant background.

    The divergence charges for spreading such a bin over its level, and so shrinks the range until a level is one bin
    wide. Quantization does no such spreading.
    """
    padded = np.pad(counts, _NEIGHBOURS, mode="edge")
    typical = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOURS + 1), axis=1)
    beyond_chance = _SPIKE_RATIO * typical + 5 * np.sqrt(typical + 1)
    return np.where(counts > beyond_chance, np.maximum(typical, 1), counts)


def _divergences(counts: Array, levels: int) -> Array:
    """KL(P || Q) for each number of bins kept, from `levels` to BINS.

    P is the kept bins with the clipped values added to the last. Q is the kept bins with each level's count spread
    evenly over its bins that are not empty. Running sums give every candidate in one step.
    """
    mass, filled, entropy = (np.append(0, np.cumsum(term)) for term in (counts, counts > 0, _times_log(counts, counts)))
    if not mass[-1]:
        return np.zeros(BINS - levels + 1)
    kept = np.arange(levels, BINS + 1)
    bounds = -(-kept[:, None] * np.arange(levels + 1) // levels)
    level_mass = np.diff(mass[bounds])
    density = level_mass / np.maximum(np.diff(filled[bounds]), 1)
    clipped, last = mass[-1] - mass[kept], counts[kept - 1]
    own = entropy[kept - 1] + _times_log(last + clipped, last + clipped)
    cross = _times_log(level_mass, density).sum(1) + _times_log(clipped, density[:, -1])
    divergences = (own - cross) / mass[-1] + np.log(np.maximum(mass[kept], 1) / mass[-1])
    # Q is zero in an empty last bin, where P holds the clipped values. Rounding lets equal minima tie.
    return np.where((last == 0) & (clipped > 0), np.inf, divergences.round(12))
