"""Per-channel statistics of a tensor, and an estimate of how far unseen samples will exceed the peaks seen.

The estimate is the peaks-over-threshold method of extreme value theory. Each run gives one peak for each channel and
sign. The mean excess of the largest few over the next is the scale of an exponential tail.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxq.numerics.arrays import Array

_TAIL_RUNS = 10  # the peaks that a tail is fitted to. One more is kept, as their threshold
_TAIL_OF_ONE_RUN = 1 / 8  # of its peak
_MOMENT_ROWS = 256  # about so many positions of each run count in the mean and variance
# Only a run's largest value is recorded. Up to so many values near it are taken to be clipped with it.
_MOST_CLIPPED_TOGETHER = 4.0

# The widening is a factor on the fitted tail. It is larger for heavier tails.
_LEAST_WIDENING = 0.5
_GAUSSIAN_WIDENING = 0.8
_EXPONENTIAL_WIDENING = 1.2
_MOST_WIDENING = 1.5
_TOP_GAPS = 3  # the gaps between peaks that are compared with all gaps, to tell how heavy a tail is
_PRIOR_CHANNELS = 4  # imagined channels with exponential tails, as the trend of a few real ones is mostly chance


@dataclass
class ChannelStatistics:
    """The peaks, mean and variance of each channel of a tensor."""

    runs: int
    positions: int
    """The number of values in each channel, over all runs."""
    peaks: Array
    """[2, ranks, channels], largest first: the top few of the runs' maxima, and of their negated minima."""
    rows: int
    """The number of positions that were sampled for `sums`."""
    sums: Array
    """[3, channels]: the count of nonzero values, the sum of the values, and the sum of their squares."""

    @staticmethod
    def of(values: Array, with_moments: bool = True) -> "ChannelStatistics":
        """Summarize one run, given as [before, channels, after]."""
        before, channels, after = values.shape
        positions = before * after
        peaks = np.stack([values.max((0, 2)), -values.min((0, 2))])[:, None]
        if not with_moments:
            return ChannelStatistics(runs=1, positions=positions, peaks=peaks, rows=0, sums=np.zeros((3, channels)))

        # Odd strides stay out of step with axes whose lengths are powers of two.
        stride_before = (before * min(after, _MOMENT_ROWS) // _MOMENT_ROWS) | 1
        stride_after = (after // _MOMENT_ROWS) | 1
        sampled = values[::stride_before, :, ::stride_after]
        rows = sampled.shape[0] * sampled.shape[2]
        nonzero = np.count_nonzero(sampled, (0, 2))
        totals = sampled.sum((0, 2))
        squares = np.einsum("bca,bca->c", sampled, sampled)
        sums = np.array([nonzero, totals, squares], np.float64)
        return ChannelStatistics(runs=1, positions=positions, peaks=peaks, rows=rows, sums=sums)

    def merge(self, other: "ChannelStatistics") -> None:
        self.runs += other.runs
        self.positions += other.positions
        self.rows += other.rows
        self.sums = self.sums + other.sums
        peaks = self.peaks
        for rank in range(other.peaks.shape[1]):
            peaks = _with_peak(peaks, other.peaks[:, rank : rank + 1])
        self.peaks = peaks

    def without_loudest(self) -> "ChannelStatistics":
        """As if each channel's largest peak had not been seen, if there is another."""
        return replace(self, peaks=self.peaks[:, 1:]) if self.peaks.shape[1] > 1 else self

    @property
    def is_finite(self) -> bool:
        """Whether it has a mean and a variance, and no NaN or infinity."""
        return bool(self.rows and np.isfinite(self.peaks).all() and np.isfinite(self.sums).all())

    @property
    def activity(self) -> Array:
        """[channels]: the share of values that are not zero. Zeros have no rounding error."""
        nonzero = self.sums[0]
        return (nonzero + 1) / (self.rows + 1)

    @property
    def mean(self) -> Array:
        """[channels]"""
        totals = self.sums[1]
        return totals / self.rows

    @property
    def variance(self) -> Array:
        """[channels]"""
        squares = self.sums[2]
        return np.maximum(squares / self.rows - self.mean**2, 0)

    @property
    def tails(self) -> Array:
        """[2, channels]: the mean excess, by which a run that sets a new record beats the old one on average.

        A peak of zero says nothing of a channel's tail, so the typical excess of the other channels stands in for it.
        """
        ranks = self.peaks.shape[1] - 1
        if not ranks:
            return np.abs(self.peaks[:, 0], dtype=np.float64) * _TAIL_OF_ONE_RUN
        top_peaks = self.peaks[:, :ranks]
        threshold = self.peaks[:, ranks:]
        excess = (top_peaks - threshold).sum(1, np.float64)
        zero_peaks = (top_peaks == 0).sum(1)
        typical = np.array([_typical_excess(excess[sign], zero_peaks[sign]) for sign in range(2)])
        borrowed = zero_peaks * typical[:, None] / ranks
        return self._widening * (excess + borrowed) / ranks

    @property
    def clipped_together(self) -> float:
        """How many values are likely to be clipped when a run's peak is."""
        positions_per_run = self.positions / self.runs
        return min(math.sqrt(positions_per_run), _MOST_CLIPPED_TOGETHER)

    @property
    def _widening(self) -> float:
        """The factor on the fitted tails, from how heavy they look over all channels.

        For an exponential tail, the normalized spacings (each gap between sorted peaks, times its rank) are all alike.
        Towards the top they grow for a heavier tail and shrink for a Gaussian, and that goes on past the largest peak.
        """
        ranks = self.peaks.shape[1]
        if ranks < 2:  # one run has no gaps, and so shows no trend
            return _EXPONENTIAL_WIDENING
        spacings = -np.diff(self.peaks, axis=1) * np.arange(1, ranks)[:, None]
        top_mean = spacings[:, :_TOP_GAPS].mean(1, np.float64)
        overall_mean = spacings.mean(1, np.float64)
        has_gaps = overall_mean > 0
        ratios = top_mean[has_gaps] / overall_mean[has_gaps]
        trend = (ratios.sum() + _PRIOR_CHANNELS) / (ratios.size + _PRIOR_CHANNELS)
        return float(np.clip(_EXPONENTIAL_WIDENING * trend**3, _LEAST_WIDENING, _MOST_WIDENING))

    def unseen_clipping(self, thresholds: Array) -> Array:
        """[thresholds, channels]: the squared clipping error expected of record values, in as many new runs again."""
        tails = np.maximum(self.tails, 1e-30)
        records = self.peaks[:, 0]
        headroom = thresholds[:, None, None] - records  # [thresholds, 2, channels]

        # A Gaussian tail steepens in proportion to the distance from the mean. An exponential one does not.
        narrowing = _EXPONENTIAL_WIDENING - self._widening
        gaussian_share = np.clip(narrowing / (_EXPONENTIAL_WIDENING - _GAUSSIAN_WIDENING), 0, 1)
        from_mean = np.abs(records - np.stack([self.mean, -self.mean]))
        from_mean = np.maximum(from_mean, np.median(from_mean, 1, keepdims=True))
        from_mean = np.maximum(from_mean, tails)

        past_record = np.maximum(headroom, 0)
        steepening = 1 + gaussian_share * past_record / from_mean
        chance_to_exceed = np.exp(-past_record / tails * steepening)
        mean_overshoot = np.where(headroom > 0, tails * chance_to_exceed, tails - headroom)
        return (2 * tails * mean_overshoot).sum(1)


def _with_peak(peaks: Array, new: Array) -> Array:
    """Sorted `peaks`, [2, ranks, channels], with `new`, [2, 1, channels], inserted. Only the largest few are kept.

    This is a step of insertion sort, as numpy is slow to sort so many short columns. Each place gets `new`, clamped
    between the peak that was there and the one above it.
    """
    above = np.concatenate([new, peaks], 1)
    above[:, 0] = np.inf
    below = np.concatenate([peaks, new], 1)
    merged = np.minimum(above, np.maximum(below, new))
    return merged[:, : _TAIL_RUNS + 1]


def _typical_excess(excess: Array, zero_peaks: Array) -> Array:
    """Of [channels]: the median over those with no peak of zero, or the largest if all have one."""
    is_active = zero_peaks == 0
    if is_active.any():
        return np.median(excess[is_active])
    return excess.max()
