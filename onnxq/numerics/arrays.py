"""The array type, and shapes for broadcasting along one axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def along(values: Array, axis: int | None, rank: int) -> Array:
    """`values` shaped to broadcast along `axis` of an array of this rank. A scalar has no axis."""
    if axis is None:
        return values
    return values.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def largest_magnitude(values: Array, axis: int | None = None) -> Array:
    """The largest magnitude at each index of `axis`, or of all values. Makes no copy of them."""
    others = None if axis is None else tuple(index for index in range(values.ndim) if index != axis % values.ndim)
    return np.asarray(np.maximum(values.max(others, initial=0), -values.min(others, initial=0)))


def as_array(value: Any) -> Array:
    """Sequences and maps as plain arrays. A classifier's list of maps becomes a row of scores for each."""
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return np.array([list(entry.values()) for entry in value])
        alike = len({entry.shape for entry in value}) <= 1
        return np.array(value) if alike else np.concatenate([entry.reshape(-1) for entry in value])
    return np.asarray(() if value is None else list(value.values()) if isinstance(value, dict) else value)
