"""The signal-to-quantization-noise ratio (SQNR) from running sums, and tests of whether two of them differ."""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array, dot

EXACT_DB = 200.0
"""The SQNR of identical values. It is finite so that JSON can hold it, and above what float32 can resolve."""
_BLOCK = 1 << 20  # values that are widened to float64 at a time
_STANDARD_ERRORS = 1.5  # a difference within so many may be chance
_MOST_CHANCE_DB = 4.0  # a larger loss is never put down to chance


@dataclass
class ErrorSums:
    """The running sums that give the SQNR, the cosine and the largest error."""

    count: int = 0
    signal: float = 0.0
    """The sum of the squares of the reference's values."""
    other_signal: float = 0.0
    """The same for the values that are compared with them."""
    noise: float = 0.0
    """The sum of the squared errors."""
    largest: float = 0.0
    """The largest absolute error."""

    def add(self, want: Array, got: Array) -> None:
        """Take in the reference's values and those to compare with them. Both have the same shape."""
        want = np.reshape(want, -1)
        got = np.reshape(got, -1)
        for start in range(0, want.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            self._add_block(np.asarray(want[block], np.float64), np.asarray(got[block], np.float64))

    def _add_block(self, want: Array, got: Array) -> None:
        self.count += want.size
        is_finite = np.isfinite(want) & np.isfinite(got)
        if not is_finite.all():
            # Infinite logits that both models give are no error. Any other NaN or infinity is an unbounded one.
            if not np.array_equal(want[~is_finite], got[~is_finite], equal_nan=True):
                self.noise = math.inf
                self.largest = math.inf
            want = want[is_finite]
            got = got[is_finite]
        error = got - want
        self.signal += dot(want, want)
        self.other_signal += dot(got, got)
        self.noise += dot(error, error)
        self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    def merge(self, other: "ErrorSums") -> None:
        self.count += other.count
        self.signal += other.signal
        self.other_signal += other.other_signal
        self.noise += other.noise
        self.largest = max(self.largest, other.largest)

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return EXACT_DB
        if not self.signal or math.isinf(self.noise):
            return -math.inf
        return min(10 * math.log10(self.signal / self.noise), EXACT_DB)

    @property
    def cosine(self) -> float:
        if not self.noise:
            return 1.0
        norms = math.sqrt(self.signal) * math.sqrt(self.other_signal)
        if not norms or math.isinf(self.noise):
            return math.nan
        cosine = (self.signal + self.other_signal - self.noise) / (2 * norms)  # the law of cosines
        return min(max(cosine, -1.0), 1.0)


def sqnr_of_noises(noises: Array) -> float:
    """The SQNR in dB of `noises`, [runs]: each run's noise, divided by the signal of all runs."""
    total = float(noises.sum())
    if not math.isfinite(total):
        return -math.inf
    least_noise = 10 ** (-EXACT_DB / 10)
    return -10 * math.log10(max(total, least_noise))


def is_worse(noises: Array, others: Array, allowance_db: float) -> bool:
    """A paired test of whether `noises` exceed `others` by more than the allowance, beyond what chance explains.

    Both are [runs], for the same runs.
    """
    loss_db = sqnr_of_noises(others) - sqnr_of_noises(noises) - allowance_db
    may_be_chance = 0 < loss_db < _MOST_CHANCE_DB and len(noises) > 1
    if not may_be_chance:
        return loss_db > 0
    excess = noises - others * 10 ** (allowance_db / 10)
    return float(excess.sum()) > _margin_of_sum(excess)


def _margin_of_sum(values: Array) -> float:
    """How much of the sum of `values`, [runs], may be sampling error."""
    deviation = float(values.std(ddof=1))
    return _STANDARD_ERRORS * deviation * math.sqrt(len(values))
