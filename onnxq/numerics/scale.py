"""Scales, which map real values onto the levels of a number format."""

from dataclasses import dataclass, field

import numpy as np

from onnxq.numerics.arrays import Array, along
from onnxq.numerics.number_format import NumberFormat

# Far enough above float32's smallest normal number that a product of two scales is still normal.
SMALLEST_SCALE = 1e-18
_SPARE_LEVEL = 0.25  # well under half a level, as a value may still be rounded to FP16


@dataclass(frozen=True)
class Granularity:
    """Which values of a tensor share a scale: all of them, or those at one index of `axis`."""

    axis: int | None = None

    def shared_axes(self, rank: int) -> tuple[int, ...]:
        """The axes to reduce over, to get one number for each scale."""
        return tuple(index for index in range(rank) if index != self.axis)

    def broadcast(self, numbers: Array, rank: int) -> Array:
        """One number for each scale, or one in all, shaped to line up with the tensor."""
        return along(numbers.astype(np.float32), self.axis if numbers.ndim else None, rank)


@dataclass(frozen=True)
class OperandSpec:
    """How an operand is to be quantized, before its range is known."""

    format: NumberFormat
    granularity: Granularity = field(default_factory=Granularity)


@dataclass(frozen=True)
class Scale:
    """An operand's quantization parameters: real = (level - zero_point) * step."""

    step: Array
    format: NumberFormat
    method: str
    """Where the range came from, for the scale table."""
    granularity: Granularity = field(default_factory=Granularity)
    zero_point: Array = field(default_factory=lambda: np.zeros((), np.int32))
    """One in all, or one for each step."""

    @property
    def axis(self) -> int | None:
        return self.granularity.axis

    @property
    def ends(self) -> tuple[Array, Array]:
        """The least and the greatest real value that it can represent."""
        return (self.format.low - self.zero_point) * self.step, (self.format.high - self.zero_point) * self.step

    def in_levels(self, values: Array) -> Array:
        """The values as levels, before rounding."""
        broadcast = self.granularity.broadcast
        return values / broadcast(self.step, values.ndim) + broadcast(self.zero_point, values.ndim)

    def covers(self, values: Array) -> bool:
        """Whether no value comes near to rounding past the format's first or last level."""
        others = self.granularity.shared_axes(values.ndim)
        low, high = (self.in_levels(end(values, others, keepdims=True)) for end in (np.min, np.max))
        return bool(low.min() >= self.format.low - _SPARE_LEVEL and high.max() <= self.format.high + _SPARE_LEVEL)

    def quantize(self, values: Array) -> Array:
        """QuantizeLinear's arithmetic: halves round to even, and what lies outside the range saturates."""
        levels = self.format.round(np.asarray(values / self.granularity.broadcast(self.step, values.ndim)))
        if self.zero_point.any():
            levels += self.granularity.broadcast(self.zero_point, values.ndim)
        return self.format.cast(levels)

    def dequantize(self, levels: Array) -> Array:
        values = levels.astype(np.float32)
        values -= self.granularity.broadcast(self.zero_point, levels.ndim)
        values *= self.granularity.broadcast(self.step, levels.ndim)
        return values

    def round_trip(self, values: Array) -> Array:
        return self.dequantize(self.quantize(values))


def covering_scale(low: Array | float, high: Array | float, spec: OperandSpec, method: str) -> Scale:
    """The scale for the range from `low` to `high`, with zero exactly on a level."""
    levels = spec.format
    step = np.asarray(np.maximum(levels.steps(low, high), SMALLEST_SCALE), np.float32)
    if levels.asymmetric:
        zero_point = np.minimum(levels.low + np.rint(-np.minimum(low, 0) / step), levels.high)
    else:
        zero_point = np.asarray(0 if levels.low < 0 or np.min(low) >= 0 else (levels.high + 1) // 2)
    return Scale(step, spec.format, method, spec.granularity, np.asarray(zero_point, np.int32))
