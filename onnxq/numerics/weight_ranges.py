"""Choosing a weight's scales."""

from dataclasses import replace

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import OperandSpec, Scale, covering_scale

_SHRINKS = 1 - np.linspace(0, 0.9, 19) ** 1.5  # the factors that `mse` tries on a range, densest near 1


def choose_weight_scale(weight: Array, spec: OperandSpec, method: str) -> Scale:
    """A weight's scales by the method `max`, `mse` or `power2`."""
    low = spec.granularity.reduce(np.minimum, weight, initial=0).astype(np.float64)
    high = spec.granularity.reduce(np.maximum, weight, initial=0).astype(np.float64)
    if method == "mse":
        return _mse_scale(weight, low, high, spec)
    if method == "power2":
        return _power_of_two_scale(low, high, spec)
    return covering_scale(low, high, spec, method)


def _mse_scale(weight: Array, low: Array, high: Array, spec: OperandSpec) -> Scale:
    """A grid search for the ranges with the least squared error. `low` and `high` have the scales' shape."""

    def squared_error(shrink: float) -> Array:
        scale = covering_scale(low * shrink, high * shrink, spec, "mse")
        squares = np.square(scale.round_trip(weight) - weight)
        return spec.granularity.reduce(np.add, squares, dtype=np.float64)

    errors = [squared_error(shrink) for shrink in _SHRINKS]
    best = _SHRINKS[np.argmin(errors, axis=0)]
    return covering_scale(low * best, high * best, spec, "mse")


def _power_of_two_scale(low: Array, high: Array, spec: OperandSpec) -> Scale:
    """TVM's rule: the range is the next power of two, so that scaling is a bit shift."""
    amax = np.maximum(np.maximum(-low, high), 2.0**-50)
    limit = 2.0 ** np.ceil(np.log2(amax))
    levels = 2 ** np.ceil(np.log2(max(spec.format.high, 2)))
    step = np.asarray(limit / levels, np.float32)
    symmetric = replace(spec.format, asymmetric=False)
    return Scale(step, symmetric, "power2", spec.granularity)
