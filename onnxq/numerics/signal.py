"""What an output's error is measured against: the part of the output that varies from sample to sample.

An offset, a grid of anchors or a class's bias is the same for every input, so it is no signal. Nor is a mask's large
negative value, wherever the input puts it.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.numerics.metrics import ErrorSums

_SURELY_MASKED = -8000.0
"""Below this, all masked values mean the same, so they cannot be in error."""
_MASK_FLOORS = (-80.0, _SURELY_MASKED)
_MASK_GAP = 4  # a mask is at least this many times as large as any real value
_FLOAT32_RESOLUTION = 1e-11  # of an output's energy. What varies by less is float32's own rounding


class Variation:
    """The squared distances of samples from their mean, which each position has for itself.

    Along an axis whose length differs between samples, such as that of tokens, the positions share one mean.
    """

    def __init__(self) -> None:
        self._mean: Array | None = None
        self._counts: Array = np.zeros(())

    def add(self, values: Array, is_real: Array | None = None) -> tuple[float, float]:
        """Take in one sample, by Chan's update. Returns the squares and the degrees of freedom that it adds."""
        if not values.size:
            return 0.0, 0.0
        if self._mean is None:
            self._mean = np.zeros(values.shape)
        elif values.ndim != self._mean.ndim:
            flat = (-1, *[1] * (max(self._mean.ndim, 1) - 1))
            self._counts = np.broadcast_to(self._counts, self._mean.shape).reshape(flat)
            self._mean = self._mean.reshape(flat)
            values = values.reshape(flat)
            is_real = None if is_real is None else is_real.reshape(flat)
        axes = tuple(axis for axis, length in enumerate(values.shape) if length != self._mean.shape[axis])
        weights = np.ones(()) if is_real is None else is_real
        self._mean, self._counts, old_squares, old_freedom = _pooled(self._mean, self._counts, axes)
        mean, counts, squares, freedom = _pooled(values, weights, axes)
        total = self._counts + counts
        share = counts / np.maximum(total, 1)
        distance = mean - self._mean
        step = distance * share
        squares += _dot(distance, step * self._counts)
        freedom += float(np.mean((self._counts > 0) & (counts > 0))) * distance.size
        self._mean = self._mean + step
        self._counts = total
        return old_squares + squares, old_freedom + freedom

    def between_positions(self) -> float:
        """The mean square by which the positions' means differ from one another."""
        if self._mean is None:
            return 0.0
        _, _, squares, freedom = _pooled(self._mean, self._counts, tuple(range(self._mean.ndim)))
        return squares / freedom if freedom else 0.0


def _pooled(means: Array, counts: Array, axes: tuple[int, ...]) -> tuple[Array, Array, float, float]:
    """Groups joined along some axes: their means and counts, and the squares and degrees of freedom between them."""
    if all(means.shape[axis] == 1 for axis in axes):
        return means, counts, 0.0, 0.0
    counts = np.broadcast_to(counts, means.shape).astype(np.float64)
    total = counts.sum(axes, keepdims=True)
    mean = (means * counts).sum(axes, keepdims=True) / np.maximum(total, 1)
    distance = means - mean
    return mean, total, _dot(distance, distance * counts), float(np.count_nonzero(counts) - np.count_nonzero(total))


def _dot(first: Array, second: Array) -> float:
    # einsum stays on one thread, where BLAS would leave its own spinning beside onnxruntime's.
    return float(np.einsum("i,i", np.reshape(first, -1), np.reshape(second, -1)))


@dataclass
class _Reading:
    """An output's sums, if the values down from `floor` are taken for a mask."""

    floor: float = -math.inf
    sums: ErrorSums = field(default_factory=ErrorSums)
    variation: Variation = field(default_factory=Variation)
    rows: list[Array] = field(default_factory=list)
    """For each sample: its noise, its squares, their degrees of freedom, and its count of real values."""
    largest_real: float = 0.0
    highest_masked: float = -math.inf

    @property
    def has_gap(self) -> bool:
        return self.highest_masked <= -_MASK_GAP * self.largest_real

    def add(self, want: Array, got: Array, continues: bool) -> None:
        is_real = np.isfinite(want)
        if math.isfinite(self.floor):
            is_masked = want <= self.floor
            is_real &= ~is_masked
            self.highest_masked = max(self.highest_masked, float(want.max(initial=-math.inf, where=is_masked)))
            with np.errstate(invalid="ignore"):
                got = np.where(is_masked, np.maximum(got, _SURELY_MASKED) - np.maximum(want, _SURELY_MASKED), got)
            want = np.where(is_masked, 0, want)
        sample = ErrorSums()
        sample.add(want, got)
        self.sums.merge(sample)
        count = np.count_nonzero(is_real)
        is_whole = count == want.size
        real = want if is_whole else np.where(is_real, want, 0)
        self.largest_real = max(self.largest_real, float(largest_magnitude(real)))
        squares, freedom = self.variation.add(real, None if is_whole else is_real)
        row = np.array([sample.noise, squares, freedom, count])
        self.rows.append(row + self.rows.pop() if continues and self.rows else row)


class SignalAndNoise:
    """One tensor's signal and noise, sample by sample.

    Whether low values are a mask is known only after the last sample, so each possibility has sums of its own.
    """

    def __init__(self) -> None:
        self._whole = _Reading()
        self._masked: dict[float, _Reading] = {}

    def add(self, want: Array, got: Array, continues: bool = False) -> None:
        """Take in one sample, or with `continues` a further step of the last one."""
        want, got = np.asarray(want), np.asarray(got)
        if want.dtype.kind != "f":
            want = want.astype(np.float64)
        lowest = want.min(initial=0)
        for floor in _MASK_FLOORS:
            if lowest <= floor and floor not in self._masked:
                self._masked[floor] = replace(deepcopy(self._whole), floor=floor)
        for reading in (self._whole, *self._masked.values()):
            if reading.has_gap:
                reading.add(want, got, continues)

    @property
    def sums(self) -> ErrorSums:
        return self._reading().sums

    @property
    def floor(self) -> float:
        """Values down from this are a mask."""
        return self._reading().floor

    @property
    def noises(self) -> Array:
        return self._columns()[0]

    @property
    def signals(self) -> Array:
        """Each sample's signal. Where the samples do not differ, as when there is one, the positions stand in."""
        _, squares, freedom, counts = self._columns()
        reading = self._reading()
        energy = reading.sums.signal / max(counts.sum(), 1)
        if not squares.sum() > _FLOAT32_RESOLUTION * energy * freedom.sum():
            spread = reading.variation.between_positions()
            is_resolved = spread > _FLOAT32_RESOLUTION * energy
            return counts * (spread if is_resolved else energy)
        # The first value at a position only sets its mean, and is given the others' average.
        variance = squares.sum() / freedom.sum()
        signals = np.maximum(squares + (counts - freedom) * variance, 0)
        return signals * (counts.sum() * variance / signals.sum())

    @property
    def signal_per_value(self) -> float:
        return float(self.signals.sum() / max(self._columns()[3].sum(), 1))

    @property
    def sqnr_db(self) -> float:
        return ErrorSums(signal=float(self.signals.sum()), noise=self.sums.noise).sqnr_db

    def _columns(self) -> Array:
        return np.reshape(self._reading().rows, (-1, 4)).T

    def _reading(self) -> _Reading:
        for floor in _MASK_FLOORS:
            reading = self._masked.get(floor)
            if reading is not None and reading.has_gap and reading.largest_real:
                return reading
        return self._whole
