"""The signal of an output's SQNR: the part of the output that varies from sample to sample.

An offset, a grid of anchors or a class's bias is the same for every input, so it is no signal. Nor is a mask's large
negative value, wherever the input puts it. The values that are finite and not masked are called *real*.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.numerics.metrics import ErrorSums
from onnxq.numerics.variation import Variation

_SURELY_MASKED = -8000.0
"""Below this, all masked values mean the same, so they cannot be in error."""
_MASK_FLOORS = (-80.0, _SURELY_MASKED)  # values at or under one of these may be a mask
_MASK_GAP = 4  # a mask is at least this many times as large as any real value
_FLOAT32_RESOLUTION = 1e-11  # of an output's mean square. What varies by less is float32's own rounding


class _PerSample(NamedTuple):
    """Each field is [samples]."""

    noises: Array
    squares: Array
    """The squared deviations from the mean of the samples before."""
    freedom: Array
    """The degrees of freedom of `squares`."""
    real_values: Array
    """How many there are."""


@dataclass
class _MaskHypothesis:
    """An output's sums, supposing that its values at or under `floor` are a mask."""

    floor: float = -math.inf
    sums: ErrorSums = field(default_factory=ErrorSums)
    variation: Variation = field(default_factory=Variation)
    rows: list[Array] = field(default_factory=list)
    """For each sample, [4]: the fields of `_PerSample`."""
    largest_real: float = 0.0
    highest_masked: float = -math.inf

    @property
    def holds(self) -> bool:
        """Whether the masked values lie far enough below the real ones to be a mask."""
        return self.highest_masked <= -_MASK_GAP * self.largest_real

    def per_sample(self) -> _PerSample:
        noises, squares, freedom, real_values = np.reshape(self.rows, (-1, 4)).T
        return _PerSample(noises, squares, freedom, real_values)

    def add(self, want: Array, got: Array, continues: bool) -> None:
        is_real = np.isfinite(want)
        if math.isfinite(self.floor):
            is_masked = want <= self.floor
            is_real &= ~is_masked
            highest_masked = float(want.max(initial=-math.inf, where=is_masked))
            self.highest_masked = max(self.highest_masked, highest_masked)
            # A masked value is moved to zero, where it adds no signal. It keeps any error above `_SURELY_MASKED`.
            with np.errstate(invalid="ignore"):
                got = np.where(is_masked, np.maximum(got, _SURELY_MASKED) - np.maximum(want, _SURELY_MASKED), got)
            want = np.where(is_masked, 0, want)
        sample = ErrorSums()
        sample.add(want, got)
        self.sums.merge(sample)

        real_values = np.count_nonzero(is_real)
        if real_values == want.size:
            added = self.variation.add(want)
        else:
            want = np.where(is_real, want, 0)
            added = self.variation.add(want, is_real)
        self.largest_real = max(self.largest_real, float(largest_magnitude(want)))

        row = np.array([sample.noise, added.squares, added.freedom, real_values])
        if continues and self.rows:
            self.rows[-1] = self.rows[-1] + row
        else:
            self.rows.append(row)


class SignalAndNoise:
    """One tensor's signal and noise, sample by sample.

    Whether low values are a mask is known only after the last sample, so each hypothesis has sums of its own.
    """

    def __init__(self) -> None:
        self._unmasked = _MaskHypothesis()
        self._masked: dict[float, _MaskHypothesis] = {}

    def add(self, want: Array, got: Array, continues: bool = False) -> None:
        """Take in one sample, or with `continues` a further step of the last one.

        `want` is FP32's values and `got` the other model's. They have the same shape, which may vary between samples.
        """
        want = np.asarray(want)
        got = np.asarray(got)
        if want.dtype.kind != "f":
            want = want.astype(np.float64)
        lowest = want.min(initial=0)
        for floor in _MASK_FLOORS:
            if lowest <= floor and floor not in self._masked:
                # No earlier sample reached this floor, so its sums so far are the unmasked ones.
                self._masked[floor] = replace(deepcopy(self._unmasked), floor=floor)
        for hypothesis in (self._unmasked, *self._masked.values()):
            if hypothesis.holds:
                hypothesis.add(want, got, continues)

    @property
    def sums(self) -> ErrorSums:
        return self._accepted().sums

    @property
    def floor(self) -> float:
        """Values at or under this are a mask."""
        return self._accepted().floor

    @property
    def noises(self) -> Array:
        """[samples]: the summed squared error of each."""
        return self._accepted().per_sample().noises

    @property
    def signals(self) -> Array:
        """[samples]: the summed squared deviation of each from the mean of all.

        Where the samples do not differ, as when there is only one, the variance between positions stands in. Where the
        positions do not differ either, the mean square does.
        """
        hypothesis = self._accepted()
        _, squares, freedom, real_values = hypothesis.per_sample()
        mean_square = hypothesis.sums.signal / max(real_values.sum(), 1)
        least_variance = _FLOAT32_RESOLUTION * mean_square
        samples_differ = squares.sum() > least_variance * freedom.sum()
        if not samples_differ:
            between_positions = hypothesis.variation.between_positions()
            if between_positions > least_variance:
                return real_values * between_positions
            return real_values * mean_square

        variance = squares.sum() / freedom.sum()
        # The first value at a position only sets its mean, so it is credited with the average variance.
        first_values = real_values - freedom
        signals = np.maximum(squares + first_values * variance, 0)
        total = real_values.sum() * variance
        return signals * (total / signals.sum())

    @property
    def signal_per_value(self) -> float:
        real_values = self._accepted().per_sample().real_values
        return float(self.signals.sum() / max(real_values.sum(), 1))

    @property
    def sqnr_db(self) -> float:
        return ErrorSums(signal=float(self.signals.sum()), noise=self.sums.noise).sqnr_db

    def _accepted(self) -> _MaskHypothesis:
        """The hypothesis with the highest floor that holds and leaves some real values, or else that of no mask."""
        for floor in _MASK_FLOORS:
            hypothesis = self._masked.get(floor)
            if hypothesis is not None and hypothesis.holds and hypothesis.largest_real:
                return hypothesis
        return self._unmasked
