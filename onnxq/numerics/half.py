"""What FP16 can hold, and scales that it holds exactly."""

import numpy as np

from onnxq.numerics.arrays import Array

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
_LARGEST_STEP = LARGEST / 128  # so that every dequantized INT8 value is finite in FP16
_MOST_NOISE_GROWTH = 1.1


def fit_half(steps: Array, spare_factor: float = 1.0) -> Array:
    """The steps rounded up to normal FP16 numbers, or unchanged if that would add over 10% to the rounding noise.

    Steps of a floating-point format may grow by a `spare_factor` at no cost.
    """
    if steps.max() > _LARGEST_STEP:
        return steps
    wanted = np.maximum(steps, SMALLEST_NORMAL)
    nearest = wanted.astype(np.float16)
    next_up = np.nextafter(nearest, np.float16(np.inf))
    fitted = np.asarray(np.where(nearest < wanted, next_up, nearest), np.float32)

    old_noise = np.square(steps, dtype=np.float64).sum()
    new_noise = np.square(fitted, dtype=np.float64).sum()
    if new_noise <= _MOST_NOISE_GROWTH * spare_factor**2 * old_noise:
        return fitted
    return steps


def nearest_half(values: Array) -> Array:
    """The values rounded to FP16, as float32. Those outside FP16's normal range stay as they are."""
    rounded = values.clip(-LARGEST, LARGEST).astype(np.float16).astype(np.float32)
    is_normal = (np.abs(values) >= SMALLEST_NORMAL) & (np.abs(values) <= LARGEST)
    return np.where(is_normal, rounded, values)


def is_exact_half(steps: Array) -> bool:
    """Whether FP16 holds these scales exactly, and 128 times the largest too."""
    in_range = steps.min() >= SMALLEST_NORMAL and steps.max() <= _LARGEST_STEP
    return bool(in_range and np.array_equal(steps.astype(np.float16), steps))
