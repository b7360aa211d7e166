"""Matching a raw feed's arrays to a model's inputs: names, types and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.data.batch import RawFeed
from onnxq.data.numpy_files import LABELS_KEY, StoredArray
from onnxq.errors import Error, nearest, one_line, quoted
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.numerics.arrays import Array


@dataclass(frozen=True)
class InputValues:
    """The values that a raw feed holds for one input."""

    tensor: Tensor
    values: Array | StoredArray
    origin: str
    extra_axes: int
    """1 where each row is a whole input, -1 where the batch axis is missing."""

    @property
    def rows(self) -> int:
        return self.values.shape[0] if self.values.shape and self.extra_axes >= 0 else 1

    def take(self, rows: slice | None, first_sample: int) -> Array:
        """Some rows, or all, in the input's type and rank."""
        if rows is not None and self.extra_axes >= 0:
            values = self.values[rows]
        else:
            values = self.values.whole() if isinstance(self.values, StoredArray) else self.values
        values = values[None] if self.extra_axes < 0 else values[0, ...] if self.extra_axes else values
        return self._converted(values, first_sample)

    def _converted(self, values: Array, first_sample: int) -> Array:
        dtype = self.tensor.dtype
        assert dtype is not None
        if dtype.kind == "O":
            return values.astype(str).astype(object)
        with np.errstate(all="ignore"):
            converted = np.asarray(values, dtype, order="C")
        bad = ~np.isfinite(converted) if dtype.kind == "f" else converted != values
        if bad.any():
            position = np.unravel_index(np.argmax(bad), bad.shape)
            sample = first_sample + (int(position[0]) if position and not self.extra_axes else 0)
            value = values[position]
            found = "NaN" if value != value else value
            raise Error(
                f"{self.origin}: input {self.tensor.name!r}, sample {sample}: got {found}, expected "
                f"{'finite ' if dtype.kind == 'f' else ''}{dtype} values. Mend or remove that sample"
            )
        return converted


def input_values(raw: RawFeed, inputs: Sequence[Tensor]) -> tuple[list[InputValues], dict[str, Any]]:
    """A raw feed's tensors, and its sequences, maps and optional values, which are passed on as they are."""
    given = by_name(raw, inputs)
    columns = [_column(tensor, given[tensor.name], raw.origin) for tensor in inputs if tensor.dtype is not None]
    return columns, {tensor.name: given.get(tensor.name) for tensor in inputs if tensor.dtype is None}


def by_name(raw: RawFeed, inputs: Sequence[Tensor]) -> Mapping[str, Any]:
    """A raw feed's values by input. All must be there."""
    names = [tensor.name for tensor in inputs]
    if not isinstance(raw.values, Mapping):
        if len(raw.values) < len(inputs) and isinstance(raw.values[0], str):
            raise Error(f"{raw.origin}: got text, expected the inputs {quoted(names)}. Give a --tokenizer")
        if len(raw.values) < len(inputs):
            raise Error(
                f"{raw.origin}: got {len(raw.values)} unnamed array(s), expected the inputs {quoted(names)}. "
                "Give an .npz or a dict, keyed by input"
            )
        return dict(zip(names, raw.values, strict=False))
    for tensor in inputs:
        optional = tensor.declared is not None and tensor.declared.type.HasField("optional_type")
        if tensor.name not in raw.values and not optional:
            spare = [str(name) for name in raw.values if name not in (*names, LABELS_KEY)]
            fix = (
                f"Rename {nearest(tensor.name, spare, 1)} if that is it"
                if spare
                else "Add it, or pair it with an output by --state"
            )
            raise Error(
                f"{raw.origin}: input {tensor.name!r} is missing: got {quoted(raw.values)}, "
                f"expected {quoted(names)}. {fix}"
            )
    return raw.values


def _column(tensor: Tensor, given: Any, origin: str) -> InputValues:
    where = f"{origin}: input {tensor.name!r}"
    values = stored_or_array(given, where)
    assert tensor.dtype is not None
    if isinstance(values, StoredArray) and values.dtype.hasobject:
        values.whole()  # refuses the pickle
    if values.dtype.kind not in "biuf" and tensor.dtype.kind != "O":
        fix = "For texts, give a --tokenizer" if values.dtype.kind == "U" else "Give one numeric array per input"
        raise Error(f"{where}: got {values.dtype} values, expected {tensor.dtype}. {fix}")
    if tensor.dtype.kind == "f" and values.dtype.kind in "iu" and values.dtype.itemsize <= 2:
        raise Error(
            f"{where}: got {values.dtype}, expected {tensor.dtype}. Raw pixels or audio would give wrong scales: "
            "apply the model's preprocessing and save the result as floats"
        )
    shape, wanted = values.shape, tensor.shape
    if wanted is None or (len(shape) == len(wanted) and not shapes_conflict(shape[1:], wanted[1:])):
        return InputValues(tensor, values, origin, 0)
    if shape and not shapes_conflict(shape[1:], wanted):
        return InputValues(tensor, values, origin, 1)
    if wanted and not shapes_conflict(shape, wanted[1:]):
        return InputValues(tensor, values, origin, -1)
    raise Error(f"{where}: got shape {shape_text(shape)}, expected {shape_text(wanted)}. {_shape_fix(shape, tensor)}")


def stored_or_array(value: Any, where: str) -> Array | StoredArray:
    """Whatever the user gave for one input, left in its file if it is in one."""
    return value if isinstance(value, StoredArray) else as_array(value, where)


def as_array(value: Any, where: str) -> Array:
    """Whatever the user gave for one input, as an array in memory."""
    if isinstance(value, StoredArray):
        return value.whole()
    try:
        value = value.detach().cpu() if hasattr(value, "detach") else value
        if "bfloat16" in str(getattr(value, "dtype", "")):  # numpy has no such type of its own
            value = value.float() if hasattr(value, "float") else value.astype(np.float32)
        return np.asarray(value)
    except (ValueError, TypeError) as cause:
        raise Error(f"{where}: got {type(value).__name__} ({one_line(cause)}), expected an array") from cause


def _shape_fix(shape: Sequence[int], tensor: Tensor) -> str:
    if len(shape) == tensor.rank == 4 and tensor.shape:
        for order, found, wanted in (((0, 3, 1, 2), "NHWC", "NCHW"), ((0, 2, 3, 1), "NCHW", "NHWC")):
            if not shapes_conflict([shape[axis] for axis in order[1:]], tensor.shape[1:]):
                return f"The data looks {found} and the model takes {wanted}: apply transpose{order}"
    return "Give samples of the model's shape, stacked along axis 0"
