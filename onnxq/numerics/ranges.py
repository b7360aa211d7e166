"""Calibration methods: from a histogram to the magnitude at which a tensor is clipped."""

import numpy as np

from onnxq.numerics.arrays import Array, prefix_sums
from onnxq.numerics.entropy import kl_threshold, tvm_kl_threshold
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.number_format import NumberFormat

_MSE_CANDIDATES = 2.0 ** -np.linspace(0, 6, 121)  # as shares of amax, over six octaves
# Zeros count as at most 75% of a tensor. More would turn a harmless percentile into clipping much of the rest.
_MOST_ZEROS_PER_VALUE = 3
_KL_MOST_CLIPPED = 0.1  # percent of the values that are not zero


def threshold(
    histogram: Histogram, method: str, number_format: NumberFormat, percentile: float = 99.99, tvm: bool = False
) -> float:
    """The magnitude at which a method clips a tensor: `max`, `percentile`, `kl` or `mse`.

    With `tvm`, `kl` is TVM's variant instead of TensorRT's.
    """
    if method == "max" or not histogram.amax:
        return histogram.amax
    if method == "percentile":
        return _percentile_threshold(histogram, percentile)
    if method == "kl":
        return _entropy_threshold(histogram, number_format, tvm=tvm)
    return _mse_threshold(histogram, number_format)


def _percentile_threshold(histogram: Histogram, percentile: float) -> float:
    nonzero = int(histogram.counts.sum())
    zeros = min(histogram.zeros, _MOST_ZEROS_PER_VALUE * nonzero)
    found = _percentile(histogram, percentile, zeros)
    if found == 0:  # it fell among the zeros, and would clip everything
        return _percentile(histogram, percentile, zeros=0)
    return found


def _entropy_threshold(histogram: Histogram, number_format: NumberFormat, *, tvm: bool) -> float:
    levels = 2 ** (number_format.bits - 1)
    found = tvm_kl_threshold(histogram) if tvm else kl_threshold(histogram, levels)
    # The divergence weighs clipped values by their count, never by how far they move, so it needs a floor.
    floor = _percentile(histogram, 100 - _KL_MOST_CLIPPED, zeros=0)
    return max(found, floor)


def _mse_threshold(histogram: Histogram, number_format: NumberFormat) -> float:
    candidates = histogram.amax * _MSE_CANDIDATES
    rounding, clipping = squared_errors(histogram, candidates, number_format)
    return float(candidates[np.argmin(rounding + clipping)])


def squared_errors(histogram: Histogram, thresholds: Array, number_format: NumberFormat) -> tuple[Array, Array]:
    """The summed squared error of rounding, and that of clipping. Both are [thresholds]."""
    edges = histogram.edges
    centres = (edges[:-1] + edges[1:]) / 2
    lows = np.maximum(histogram.low, -thresholds)
    highs = np.minimum(histogram.high, thresholds)
    steps = number_format.steps(lows, highs)
    # A threshold past all values leaves headroom, which widens the steps.
    steps = np.where(thresholds > histogram.amax, steps * thresholds / histogram.amax, steps)
    rounding = _rounding_errors(histogram.counts, centres, steps, number_format)
    clipping = _clipping_errors(histogram.counts, centres, thresholds)
    return rounding, clipping


def _rounding_errors(counts: Array, centres: Array, steps: Array, number_format: NumberFormat) -> Array:
    """[steps]: the summed squared error of rounding. `counts` and `centres` are [bins].

    A value that rounds to zero is lost whole. Any other gets uniform noise, as bins are too coarse to say where in a
    step it lies.
    """
    count_below = prefix_sums(counts)
    squares_below = prefix_sums(counts * centres**2)
    zeroed_bins = np.searchsorted(centres, steps * number_format.finest_step / 2)
    not_zeroed = count_below[-1] - count_below[zeroed_bins]
    errors = squares_below[zeroed_bins] + not_zeroed * number_format.noise(steps)
    errors += number_format.relative_noise * squares_below[-1]
    return errors


def _clipping_errors(counts: Array, centres: Array, thresholds: Array) -> Array:
    """[thresholds]: the sum of (value - threshold) ** 2 over the values above. `counts` and `centres` are [bins]."""
    first_clipped_bins = np.searchsorted(centres, thresholds)

    def sum_over_clipped(terms: Array) -> Array:
        suffix_sums = prefix_sums(terms[::-1])[::-1]
        return suffix_sums[first_clipped_bins]

    count = sum_over_clipped(counts)
    total = sum_over_clipped(counts * centres)
    squares = sum_over_clipped(counts * centres**2)
    return np.maximum(squares - 2 * thresholds * total + thresholds**2 * count, 0)


def clipped_share(histogram: Histogram, limit: float) -> float:
    """The percentage of values whose magnitude is over `limit`."""
    if limit >= histogram.amax:
        return 0.0
    above = histogram.counts.sum() - histogram.count_below(limit)
    return float(100 * above / histogram.total)


def _percentile(histogram: Histogram, percent: float, zeros: int) -> float:
    """The percentile of the magnitudes and so many zeros, with linear interpolation as numpy has by default.

    Values are taken to lie evenly inside each bin.
    """
    end_ranks = zeros + np.cumsum(histogram.counts)  # the rank after each bin's last value
    last_rank = end_ranks[-1] - 1
    edges = histogram.edges

    def value_at(rank: int) -> float:
        if rank < zeros:
            return 0.0
        if rank >= last_rank:
            return histogram.amax
        index = int(np.searchsorted(end_ranks, rank, side="right"))
        share_above = (end_ranks[index] - rank - 0.5) / histogram.counts[index]
        width = edges[index + 1] - edges[index]
        return float(edges[index + 1] - share_above * width)

    rank, fraction = divmod(last_rank * percent / 100, 1)
    below = value_at(int(rank))
    above = value_at(int(rank) + 1)
    return float((1 - fraction) * below + fraction * above)
