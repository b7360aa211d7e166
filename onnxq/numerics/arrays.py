"""The array type, and small helpers for arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def along(values: Array, axis: int | None, rank: int) -> Array:
    """`values`, [n], shaped to broadcast along `axis` of an array of this rank. With no axis they are unchanged."""
    if axis is None:
        return values
    shape = [-1 if index == axis % rank else 1 for index in range(rank)]
    return values.reshape(shape)


def largest_magnitude(values: Array, axis: int | None = None) -> Array:
    """The largest absolute value (amax) at each index of `axis`, or of all values. Makes no copy of them."""
    other_axes = None
    if axis is not None:
        other_axes = tuple(index for index in range(values.ndim) if index != axis % values.ndim)
    highest = values.max(other_axes, initial=0)
    lowest = values.min(other_axes, initial=0)
    return np.asarray(np.maximum(highest, -lowest))


def prefix_sums(values: Array) -> Array:
    """From [n] to [n + 1]: the sum of the values before each index, so that `sums[b] - sums[a]` is that of `a:b`."""
    return np.append(0, np.cumsum(values))


def ceil_div(numerator: int, denominator: int) -> int:
    """Integer division that rounds up."""
    return -(-numerator // denominator)


def dot(first: Array, second: Array) -> float:
    """The dot product of two vectors, on one thread. BLAS would leave its threads spinning beside onnxruntime's."""
    return float(np.einsum("i,i", first, second))


def as_array(value: Any) -> Array:
    """Any value that onnxruntime returns as a plain array: a tensor, a sequence, a map or an empty optional."""
    if value is None:
        return np.asarray(())
    if isinstance(value, dict):
        return np.asarray(list(value.values()))
    if isinstance(value, list):
        return _sequence_as_array(value)
    return np.asarray(value)


def _sequence_as_array(entries: list[Any]) -> Array:
    """A classifier's maps become [maps, scores]. Tensors are stacked, or flattened and joined if shapes differ."""
    if entries and isinstance(entries[0], dict):
        return np.array([list(entry.values()) for entry in entries])
    shapes = {entry.shape for entry in entries}
    if len(shapes) <= 1:
        return np.array(entries)
    return np.concatenate([entry.reshape(-1) for entry in entries])
