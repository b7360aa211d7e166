"""Scales, which map real values onto the levels of a number format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxq.numerics.arrays import Array, along, ceil_div
from onnxq.numerics.number_format import NumberFormat

# Far enough above float32's smallest normal number that a product of two scales is still normal.
SMALLEST_SCALE = 1e-18
# How far past the last level a value still counts as covered. Well under a half, as FP16 may yet round the value.
_SPARE_LEVEL = 0.25
UNSIGNED_OFFSET = 128
"""How much higher a level is in uint8 than the same one in int8."""


@dataclass(frozen=True)
class Granularity:
    """Which values of a tensor share a scale.

    - Per tensor, with no `axis`: all values. The scale has the shape [].
    - Per channel, with an `axis`: those at one index of it. The scales are [length of the axis].
    - Per block, with a `block` too: that many neighbours along `axis`. The scales have the tensor's shape, but for
      one entry for each block along `axis`.
    """

    axis: int | None = None
    block: int | None = None

    def reduce(self, function: np.ufunc, values: Array, **options: Any) -> Array:
        """Reduce the values that share each scale to one number. A last block that is short is padded with zeros."""
        if self.axis is None or self.block is None:
            other_axes = tuple(axis for axis in range(values.ndim) if axis != self.axis)
            return np.asarray(function.reduce(values, other_axes, **options))
        missing = -values.shape[self.axis] % self.block
        if missing:
            padding = [(0, missing if axis == self.axis else 0) for axis in range(values.ndim)]
            values = np.pad(values, padding)
        before = values.shape[: self.axis]
        after = values.shape[self.axis + 1 :]
        blocks = values.reshape(*before, -1, self.block, *after)
        return function.reduce(blocks, self.axis + 1, **options)

    def broadcast(self, numbers: Array, shape: Sequence[int]) -> Array:
        """A scalar, or a number for each scale, as float32 that broadcasts against a tensor of this shape."""
        numbers = numbers.astype(np.float32)
        if self.axis is None or numbers.ndim == 0:
            return numbers
        if self.block is None:
            return along(numbers, self.axis, len(shape))
        block_of_index = np.arange(shape[self.axis]) // self.block
        return numbers.take(block_of_index, self.axis)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales of a tensor of this shape."""
        if self.axis is None:
            return ()
        if self.block is None:
            from_axis_on = tuple(shape[self.axis :])
            return from_axis_on[:1]  # empty if the tensor has no such axis
        return tuple(ceil_div(length, self.block) if axis == self.axis else length for axis, length in enumerate(shape))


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
    """A scalar, or one for each step."""

    @property
    def axis(self) -> int | None:
        return self.granularity.axis

    @property
    def ends(self) -> tuple[Array, Array]:
        """The least and the greatest real value that it can represent."""
        least = (self.format.low - self.zero_point) * self.step
        greatest = (self.format.high - self.zero_point) * self.step
        return least, greatest

    @property
    def as_stored(self) -> "Scale":
        """The same scale, for the levels as a file holds them."""
        if not self.format.is_stored_unsigned:
            return self
        low = self.format.low + UNSIGNED_OFFSET
        high = self.format.high + UNSIGNED_OFFSET
        unsigned = replace(self.format, dtype="uint8", low=low, high=high, is_stored_unsigned=False)
        return replace(self, format=unsigned, zero_point=np.asarray(self.zero_point + UNSIGNED_OFFSET))

    def in_levels(self, values: Array) -> Array:
        """The values as levels, before rounding."""
        broadcast = self.granularity.broadcast
        return values / broadcast(self.step, values.shape) + broadcast(self.zero_point, values.shape)

    def covers(self, values: Array) -> bool:
        """Whether none of the values would be clipped."""
        low_levels = self.granularity.reduce(np.minimum, values) / self.step + self.zero_point
        high_levels = self.granularity.reduce(np.maximum, values) / self.step + self.zero_point
        covers_low = low_levels.min() >= self.format.low - _SPARE_LEVEL
        covers_high = high_levels.max() <= self.format.high + _SPARE_LEVEL
        return bool(covers_low and covers_high)

    def quantize(self, values: Array) -> Array:
        """QuantizeLinear's arithmetic: halves round to even, and what lies outside the range saturates."""
        levels = np.asarray(values / self.granularity.broadcast(self.step, values.shape))
        levels = self.format.round(levels)
        if self.zero_point.any():
            levels += self.granularity.broadcast(self.zero_point, values.shape)
        return self.format.cast(levels)

    def dequantize(self, levels: Array) -> Array:
        """DequantizeLinear's arithmetic, in float32."""
        values = levels.astype(np.float32)
        if self.zero_point.any():
            values -= self.granularity.broadcast(self.zero_point, levels.shape)
        values *= self.granularity.broadcast(self.step, levels.shape)
        return values

    def round_trip(self, values: Array) -> Array:
        """Fake quantization: the values as they are after Q and DQ."""
        return self.dequantize(self.quantize(values))


def covering_scale(low: Array | float, high: Array | float, spec: OperandSpec, method: str) -> Scale:
    """The scale for the range from `low` to `high`, with zero exactly on a level. Both have the scales' shape."""
    step = np.asarray(np.maximum(spec.format.steps(low, high), SMALLEST_SCALE), np.float32)
    zero_point = np.asarray(_zero_point(low, step, spec.format), np.int32)
    return Scale(step, spec.format, method, spec.granularity, zero_point)


def _zero_point(low: Array | float, step: Array, number_format: NumberFormat) -> Array | int:
    """The level of zero, in ranges that start at `low`."""
    if number_format.asymmetric:
        negative_levels = np.rint(-np.minimum(low, 0) / step)
        return np.minimum(number_format.low + negative_levels, number_format.high)
    is_signed = number_format.low < 0
    if is_signed or np.min(low) >= 0:
        return 0
    return (number_format.high + 1) // 2  # negative values in an unsigned format: zero is in the middle
