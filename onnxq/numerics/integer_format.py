"""Integer formats of 2 to 32 bits."""

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat

PACKED_BITS = 4
"""Weights of this many bits or fewer are stored as int4."""


class IntegerFormat(NumberFormat):
    """Evenly spaced levels from `low` to `high`."""

    @property
    def opset(self) -> int:
        return 21 if self.dtype.endswith("int4") else 10

    def round(self, levels: Array) -> Array:
        return np.rint(levels, out=levels)

    def cast(self, levels: Array) -> Array:
        np.clip(levels, self.low, self.high, out=levels)
        return levels.astype(self.dtype.replace("int4", "int8"))  # in memory, a 4-bit value takes a byte


class Int4Format(IntegerFormat):
    """INT4 whose symmetric scales use -8 too. With only 16 levels, that one is worth having."""

    def steps(self, low: Array | float, high: Array | float) -> Array:
        if self.asymmetric:
            return super().steps(low, high)
        negative_step = np.minimum(low, 0) / self.low
        positive_step = np.maximum(high, 0) / self.high
        return np.asarray(np.maximum(negative_step, positive_step))


def symmetric_integers(bits: int) -> IntegerFormat:
    """The narrow-range format for weights of this many bits, such as -127 to 127."""
    high = 2 ** (bits - 1) - 1
    dtype = "int4" if bits <= PACKED_BITS else "int8"
    return IntegerFormat(dtype, low=-high, high=high, bits=bits)


INT8 = IntegerFormat("int8", low=-128, high=127)
# Half of int32 is left for the products that are added to the bias.
INT32_BIAS = IntegerFormat("int32", low=-(2**30), high=2**30, bits=32)
