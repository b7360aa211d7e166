"""FP8 E4M3: four bits of exponent and three of mantissa."""

import ml_dtypes
import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat


class Float8Format(NumberFormat):
    """Eight levels in each octave from 2 ** -6 up to 448, and evenly spaced subnormal ones below."""

    finest_step = 2.0**-9
    relative_noise = 7e-4  # 31.5 dB, for values that are spread evenly over the octaves

    @property
    def opset(self) -> int:
        return 19

    def round(self, levels: Array) -> Array:
        levels[...] = self.cast(levels)
        return levels

    def cast(self, levels: Array) -> Array:
        # The type has no infinity, so a value past its range would become NaN.
        np.clip(levels, self.low, self.high, out=levels)
        return levels.astype(ml_dtypes.float8_e4m3fn)


E4M3 = Float8Format("float8_e4m3fn", low=-448, high=448)
