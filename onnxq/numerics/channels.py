"""A summary of each channel of a tensor, which also says how far unseen samples are likely to reach."""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array

_TAIL_RUNS = 10
_MOMENT_ROWS = 256  # of each run
_TOP_RUNS = 3
_TAIL_WIDENING = (0.5, 1.2, 1.5)  # the least, that of an exponential tail, and the most
_GAUSSIAN_WIDENING = 0.8
_DOUBT_CHANNELS = 4  # the trend of only a few channels is mostly chance
# Only a run's one peak is recorded. Its neighbours, if it has any, are clipped with it.
_NEIGHBOURS = 4.0


@dataclass
class ChannelStatistics:
    """The peaks, mean and variance of each channel of a tensor."""

    runs: int
    positions: int
    peaks: Array
    """[2, ranks, channels]: the largest of the runs' maxima, and those of their negated minima, in falling order."""
    rows: int
    sums: Array
    """[3, channels], over `rows` of the positions: values that are not zero, the values, and their squares."""

    @staticmethod
    def of(values: Array, with_moments: bool = True) -> "ChannelStatistics":
        """Summarize one run, given as [before, channels, after]."""
        peaks = np.stack([values.max((0, 2)), -values.min((0, 2))])[:, None]
        before, _, after = values.shape
        if not with_moments:
            return ChannelStatistics(1, before * after, peaks, 0, np.zeros((3, values.shape[1])))
        some = values[:: (before * min(after, _MOMENT_ROWS) // _MOMENT_ROWS) | 1, :, :: (after // _MOMENT_ROWS) | 1]
        sums = [np.count_nonzero(some, (0, 2)), some.sum((0, 2)), np.einsum("bca,bca->c", some, some)]
        return ChannelStatistics(1, before * after, peaks, len(some) * some.shape[2], np.array(sums, np.float64))

    def merge(self, other: "ChannelStatistics") -> None:
        self.runs, self.positions = self.runs + other.runs, self.positions + other.positions
        self.rows, self.sums = self.rows + other.rows, self.sums + other.sums
        peaks = self.peaks
        for rank in range(other.peaks.shape[1]):  # insertion, as sorting so many short columns is slow
            new = other.peaks[:, rank : rank + 1]
            above, below = np.concatenate([new, peaks], 1), np.concatenate([peaks, new], 1)
            above[:, 0] = np.inf
            peaks = np.minimum(above, np.maximum(below, new))[:, : _TAIL_RUNS + 1]
        self.peaks = peaks

    @property
    def is_finite(self) -> bool:
        return bool(self.rows and np.isfinite(self.peaks).all() and np.isfinite(self.sums).all())

    @property
    def activity(self) -> Array:
        """The share of values that are not zero. Zeros have no rounding error."""
        return (self.sums[0] + 1) / (self.rows + 1)

    @property
    def mean(self) -> Array:
        return self.sums[1] / self.rows

    @property
    def variance(self) -> Array:
        return np.maximum(self.sums[2] / self.rows - self.mean**2, 0)

    @property
    def tails(self) -> Array:
        """[2, channels]: by how much, on average, a run that sets a new record beats the old one.

        A channel that was zero in most runs says little about itself, and borrows from the others.
        """
        ranks = self.peaks.shape[1] - 1
        if not ranks:
            return np.abs(self.peaks[:, 0], dtype=np.float64) / 8
        excess = (self.peaks[:, :ranks] - self.peaks[:, ranks:]).sum(1, np.float64)
        silent = (self.peaks[:, :ranks] == 0).sum(1)
        typical = [np.median(e[s == 0]) if (s == 0).any() else e.max() for e, s in zip(excess, silent, strict=True)]
        return self._widening * (excess + silent * np.array(typical)[:, None] / ranks) / ranks

    @property
    def clipped_together(self) -> float:
        """How many values a peak stands for."""
        return min(math.sqrt(self.positions / self.runs), _NEIGHBOURS)

    @property
    def _widening(self) -> float:
        """The gaps between an exponential tail's peaks, each times its rank, are alike. Towards the top, a heavier
        tail's grow and a Gaussian's shrink, and that trend goes on past the largest peak seen."""
        if self.peaks.shape[1] < 2:  # one run has no gaps, and so shows no trend
            return _TAIL_WIDENING[1]
        gaps = -np.diff(self.peaks, axis=1) * np.arange(1, self.peaks.shape[1])[:, None]
        top, whole = gaps[:, :_TOP_RUNS].mean(1, np.float64), gaps.mean(1, np.float64)
        ratios = top[whole > 0] / whole[whole > 0]
        least, exponential, most = _TAIL_WIDENING
        trend = (ratios.sum() + _DOUBT_CHANNELS) / (ratios.size + _DOUBT_CHANNELS)
        return float(np.clip(exponential * trend**3, least, most))

    def unseen_clipping(self, thresholds: Array) -> Array:
        """[thresholds, channels]: the squared error expected, in as many new runs, from values past all those seen."""
        tails = np.maximum(self.tails, 1e-30)
        room = thresholds[:, None, None] - self.peaks[:, 0]
        # A Gaussian's tail steepens in step with the distance from its middle. An exponential's does not.
        gaussian = np.clip((_TAIL_WIDENING[1] - self._widening) / (_TAIL_WIDENING[1] - _GAUSSIAN_WIDENING), 0, 1)
        reach = np.abs(self.peaks[:, 0] - np.stack([self.mean, -self.mean]))
        reach = np.maximum(np.maximum(reach, np.median(reach, 1, keepdims=True)), tails)
        beyond = np.maximum(room, 0)
        chance = np.exp(-beyond / tails * (1 + gaussian * beyond / reach))
        return (2 * tails * np.where(room > 0, tails * chance, tails - room)).sum(1)
