"""Running sums that say how far one stream of arrays is from another."""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array

EXACT_DB = 200.0
"""The SQNR of identical values. It is finite so that JSON can hold it, and above what float32 can resolve."""
_BLOCK = 1 << 20  # values that are widened to float64 at a time
_STANDARD_ERRORS, _MOST_CHANCE_DB = 1.5, 4.0
_VAGUE_SHARE = 0.37


@dataclass
class ErrorSums:
    """The running sums that give the SQNR, the cosine and the largest error."""

    count: int = 0
    signal: float = 0.0
    other_signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    def add(self, want: Array, got: Array) -> None:
        want, got = np.reshape(want, -1), np.reshape(got, -1)
        for start in range(0, want.size, _BLOCK):
            self._add_block(*(np.asarray(values[start : start + _BLOCK], np.float64) for values in (want, got)))

    def _add_block(self, want: Array, got: Array) -> None:
        self.count += want.size
        regular = np.isfinite(want) & np.isfinite(got)
        if not regular.all():
            # Infinite logits that both models give are no error. Any other NaN or infinity is an unbounded one.
            if not np.array_equal(want[~regular], got[~regular], equal_nan=True):
                self.noise = self.largest = math.inf
            want, got = want[regular], got[regular]
        error = got - want
        # einsum stays on one thread, where BLAS would leave its own spinning beside onnxruntime's.
        self.signal += float(np.einsum("i,i", want, want))
        self.other_signal += float(np.einsum("i,i", got, got))
        self.noise += float(np.einsum("i,i", error, error))
        self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    def merge(self, other: "ErrorSums") -> None:
        self.count, self.noise = self.count + other.count, self.noise + other.noise
        self.signal, self.other_signal = self.signal + other.signal, self.other_signal + other.other_signal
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
        return min(max((self.signal + self.other_signal - self.noise) / (2 * norms), -1.0), 1.0)


def sqnr_of_noises(noises: Array) -> float:
    """The SQNR that noises relative to the signal add up to."""
    total = float(noises.sum())
    return -10 * math.log10(max(total, 10 ** (-EXACT_DB / 10))) if math.isfinite(total) else -math.inf


def is_worse(noises: Array, others: Array, allowance_db: float) -> bool:
    """Whether the same runs have more noise than `others`, past the allowance and past what chance explains."""
    loss_db = sqnr_of_noises(others) - sqnr_of_noises(noises) - allowance_db
    if not 0 < loss_db < _MOST_CHANCE_DB or len(noises) < 2:
        return loss_db > 0
    excess = noises - others * 10 ** (allowance_db / 10)
    return float(excess.sum()) > _chance_in_sum(excess)


def is_vague(noises: Array) -> bool:
    """Whether a few runs hold so much of the noise that chance could move its sum by 2 dB."""
    return len(noises) > 1 and bool(np.isfinite(noises).all()) and _chance_in_sum(noises) > _VAGUE_SHARE * noises.sum()


def _chance_in_sum(values: Array) -> float:
    """How much of the sum over these runs may come from luck in drawing them."""
    return _STANDARD_ERRORS * float(values.std(ddof=1)) * math.sqrt(len(values))
