"""What a number format must provide. Each format is a subclass, in a file of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxq.numerics.arrays import Array


@dataclass(frozen=True)
class NumberFormat(ABC):
    """The values that a quantized tensor can hold. They are called levels, and a scale maps them to real values."""

    dtype: str
    """numpy's name for the ONNX type that stores it."""
    low: int
    high: int
    bits: int = 8
    asymmetric: bool = False
    """Whether the zero point is free. Otherwise a range is centred on zero, or may start there if unsigned."""
    is_stored_unsigned: bool = False
    """Whether a file holds these int8 levels and their zero point as uint8, each raised by 128."""
    finest_step: ClassVar[float] = 1.0
    """The distance between the two levels next to zero."""
    relative_noise: ClassVar[float] = 0.0
    """The variance that rounding adds to a value, divided by the value's square. It is 0 for integers."""

    @property
    @abstractmethod
    def opset(self) -> int:
        """The first ONNX opset whose Q and DQ take it."""

    @abstractmethod
    def round(self, levels: Array) -> Array:
        """Round to the nearest level, in place. It may leave saturating to `cast`."""

    @abstractmethod
    def cast(self, levels: Array) -> Array:
        """Rounded levels, saturated and in the numpy type that holds them in memory."""

    def noise(self, step: Array) -> Array:
        """The variance that rounding adds to a value at this scale, in addition to `relative_noise`."""
        return (step * self.finest_step) ** 2 / 12

    def steps(self, low: Array | float, high: Array | float) -> Array:
        """The scale that covers each range from `low` to `high`, and zero. It has their shape."""
        low = np.minimum(low, 0)
        high = np.maximum(high, 0)
        if self.asymmetric:
            return np.asarray((high - low) / (self.high - self.low))
        amax = np.maximum(-low, high)
        if self.low < 0:
            return np.asarray(amax / self.high)
        # An unsigned format gives half of its levels to negative values, where there are any.
        positive_levels = np.where(low < 0, self.high // 2, self.high)
        return np.asarray(amax / positive_levels)
