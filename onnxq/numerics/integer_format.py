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
        return np.clip(levels, self.low, self.high, out=levels).astype(self.dtype.replace("int4", "int8"))

    def noise(self, step: Array) -> Array:
        return step**2 / 12


INT8 = IntegerFormat("int8", -128, 127)
# Half of int32 is left for the products that are added to the bias.
INT32_BIAS = IntegerFormat("int32", -(2**30), 2**30, 32)
