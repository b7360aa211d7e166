"""What a number format must provide. Each format is a subclass, in a file of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array


@dataclass(frozen=True)
class NumberFormat(ABC):
    """The values that a quantized tensor can hold. They are called levels, and a scale maps them to real values."""

    dtype: str
    """The ONNX type that stores it."""
    low: int
    high: int
    bits: int = 8
    asymmetric: bool = False
    """Whether a range may have any two ends. Otherwise it is centred on zero, or starts there if unsigned."""

    @property
    @abstractmethod
    def opset(self) -> int:
        """The first ONNX opset whose Q and DQ take it."""

    @abstractmethod
    def round(self, levels: Array) -> Array:
        """Round to the nearest level, in place and without saturating."""

    @abstractmethod
    def cast(self, levels: Array) -> Array:
        """Rounded levels, saturated and in the numpy type that holds them in memory."""

    @abstractmethod
    def noise(self, step: Array) -> Array:
        """The variance that rounding adds to a value, at this scale."""

    def steps(self, low: Array | float, high: Array | float) -> Array:
        """The scale that covers each range."""
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        if self.asymmetric:
            return np.asarray((high - low) / (self.high - self.low))
        levels = self.high if self.low < 0 else np.where(low < 0, self.high // 2, self.high)
        return np.asarray(np.maximum(-low, high) / levels)
