"""Entropy calibration: the threshold with the least Kullback-Leibler divergence, by TensorRT's method or TVM's.

For a candidate threshold, P is the histogram up to it, with the clipped values added to the outermost bin. Q is the
same bins after quantization: each level's count is spread evenly over those of its bins that are not empty.
KL(P || Q) is the sum of P log P less the sum of P log Q. Prefix sums give both for all candidates at once.
"""

import numpy as np

from onnxq.numerics.arrays import Array, prefix_sums
from onnxq.numerics.histogram import Histogram

BINS = 2048
_TVM_HALF_BINS = 4000  # on either side of the middle bin
_TVM_LEVELS = 255
_TVM_SMOOTHING = 1e-4  # the count that Q gives an empty bin
_TVM_CHUNKS = 8  # the candidates are tried in so many parts, to bound memory
# A spike is a bin with over so many times the median count of its neighbours, beyond counting noise.
_SPIKE_RATIO = 2
_SPIKE_NEIGHBOURS = 8  # on either side
_SPIKE_DEVIATIONS = 5


def kl_threshold(histogram: Histogram, levels: int = 128) -> float:
    """The threshold by TensorRT's method: 2,048 bins of magnitude, and the last minimum of the divergence."""
    counts = _rebinned(histogram, np.linspace(0, histogram.amax, BINS + 1))
    counts[0] = counts[1]
    divergences = _divergences(_without_spikes(counts), levels)
    kept_bins = BINS - int(np.argmin(divergences[::-1]))
    return histogram.amax * kept_bins / BINS


def tvm_kl_threshold(histogram: Histogram) -> float:
    """The threshold by TVM's method: 8,001 signed bins and 255 levels.

    A histogram holds only magnitudes, so where both signs occur, each sign gets half of every count.
    """
    edges_in_bins = np.append(0, np.arange(_TVM_HALF_BINS + 1) + 0.5)  # the middle bin straddles zero
    edges = edges_in_bins * histogram.amax / (_TVM_HALF_BINS + 0.5)
    magnitudes = _without_spikes(_rebinned(histogram, edges))

    negative_share = 0.5 if histogram.low < 0 < histogram.high else 0.0
    middle = magnitudes[:1]
    negative = np.floor(magnitudes[1:] * negative_share)
    positive = np.ceil(magnitudes[1:] * (1 - negative_share))
    counts = np.concatenate([negative[::-1], middle, positive])

    half_widths = np.arange(_TVM_LEVELS // 2, _TVM_HALF_BINS + 1)
    chunks = np.array_split(half_widths, _TVM_CHUNKS)
    divergences = np.concatenate([_tvm_divergences(counts, chunk) for chunk in chunks])
    best_half_width = half_widths[np.argmin(divergences)]
    return float(edges[best_half_width + 1])


def _divergences(counts: Array, levels: int) -> Array:
    """KL(P || Q) for each number of bins kept, from `levels` to BINS. `counts` is [BINS]."""
    mass = prefix_sums(counts)
    total = mass[-1]
    if not total:
        return np.zeros(BINS - levels + 1)
    kept = np.arange(levels, BINS + 1)
    level_edges = (kept[:, None] * np.arange(levels + 1) + (levels - 1)) // levels  # rounded up
    level_mass, q = _quantized(counts, level_edges)

    clipped = total - mass[kept]
    last_bin = counts[kept - 1]
    p_log_p = prefix_sums(_x_log_x(counts))[kept - 1] + _x_log_x(last_bin + clipped)
    p_log_q = _x_log_y(level_mass, q).sum(1) + _x_log_y(clipped, q[:, -1])
    normalization = np.log(np.maximum(mass[kept], 1) / total)  # Q lacks the clipped values
    divergences = (p_log_p - p_log_q) / total + normalization

    is_infinite = (last_bin == 0) & (clipped > 0)  # P has the clipped values in a bin where Q is zero
    return np.where(is_infinite, np.inf, divergences.round(12))  # rounding lets equal minima tie


def _tvm_divergences(counts: Array, half_widths: Array) -> Array:
    """KL(P || Q) for each number of bins kept on either side of the middle one. `counts` is [8001]."""
    mass = prefix_sums(counts)
    first = _TVM_HALF_BINS - half_widths
    end = _TVM_HALF_BINS + half_widths + 1
    bins_per_level = (end - first) // _TVM_LEVELS
    level_edges = first[:, None] + bins_per_level[:, None] * np.arange(_TVM_LEVELS + 1)
    level_edges[:, -1] = end  # the last level takes the bins that are left over
    level_mass, q = _quantized(counts, level_edges)

    p_log_p_before = prefix_sums(_x_log_x(counts))
    p_log_p = p_log_p_before[end] - p_log_p_before[first]
    p_log_q = _x_log_y(level_mass, q).sum(1)
    low_side = (counts[first], mass[first], q[:, 0])
    high_side = (counts[end - 1], mass[-1] - mass[end], q[:, -1])
    for outer_bin, clipped, outer_q in (low_side, high_side):
        p_log_p += _x_log_x(outer_bin + clipped) - _x_log_x(outer_bin)
        p_log_q += _x_log_y(clipped, np.maximum(outer_q, _TVM_SMOOTHING))

    total = max(mass[-1], 1)
    normalization = np.log(np.maximum(mass[end] - mass[first], 1) / total)  # Q lacks the clipped values
    return (p_log_p - p_log_q) / total + normalization


def _quantized(counts: Array, level_edges: Array) -> tuple[Array, Array]:
    """Each level's count, and Q in its bins that are not empty. Both are [candidates, levels].

    `level_edges` is [candidates, levels + 1]: the bin at which each level starts, and then the end of the last.
    """
    level_mass = np.diff(prefix_sums(counts)[level_edges])
    filled_bins = np.diff(prefix_sums(counts > 0)[level_edges])
    np.maximum(filled_bins, 1, out=filled_bins)
    return level_mass, level_mass / filled_bins


def _x_log_y(x: Array, y: Array) -> Array:
    """x log y, or 0 where y is 0."""
    return x * np.log(np.where(y > 0, y, 1))


def _x_log_x(x: Array) -> Array:
    return _x_log_y(x, x)


def _rebinned(histogram: Histogram, edges: Array) -> Array:
    """The counts between `edges`, as whole numbers.

    A lone outlier stays in one bin and is not shared among several, as the divergence depends on which are empty.
    """
    below = np.rint(histogram.count_below(edges))
    total = histogram.counts.sum()
    below[-1] = total
    below[-2] = min(below[-2], total - 1)  # the largest value is in the last bin by definition
    never_falling = np.minimum.accumulate(below[::-1])[::-1]
    return np.diff(never_falling)


def _without_spikes(counts: Array) -> Array:
    """Flatten the bins that one repeated value fills, such as an image's constant background.

    Q spreads such a bin over its level, so the search would shrink the range until a level is one bin wide. Real
    quantization does no such spreading.
    """
    padded = np.pad(counts, _SPIKE_NEIGHBOURS, mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _SPIKE_NEIGHBOURS + 1)
    typical = np.median(windows, axis=1)
    counting_noise = np.sqrt(typical + 1)
    is_spike = counts > _SPIKE_RATIO * typical + _SPIKE_DEVIATIONS * counting_noise
    return np.where(is_spike, np.maximum(typical, 1), counts)
