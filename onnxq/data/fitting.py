"""Matching a raw feed's arrays to a model's inputs: names, types and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.data.batch import LABELS_KEY, RawFeed
from onnxq.data.stored_array import StoredArray
from onnxq.errors import Error, nearest, one_line, quoted
from onnxq.graph.ir import Tensor
from onnxq.graph.shapes import shape_text, shapes_conflict
from onnxq.numerics.arrays import Array

_TRANSPOSES = {("NHWC", "NCHW"): (0, 3, 1, 2), ("NCHW", "NHWC"): (0, 2, 3, 1)}


@dataclass(frozen=True)
class InputValues:
    """The values that a raw feed holds for one input: one column of the data, whose rows lie along axis 0."""

    tensor: Tensor
    values: Array | StoredArray
    origin: str
    extra_axes: int
    """1 if each row is a whole input, -1 if the batch axis is missing, and 0 if it has the input's own rank."""

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def rows(self) -> int:
        if self.extra_axes < 0 or not self.values.shape:
            return 1
        return self.values.shape[0]

    @property
    def fitted_shape(self) -> tuple[int, ...]:
        """Its shape in the input's rank."""
        if self.extra_axes < 0:
            return (1, *self.values.shape)
        return self.values.shape[self.extra_axes :]

    def take(self, rows: slice | None, first_sample: int) -> Array:
        """Some rows, or all, in the input's type and rank. `first_sample` is only for messages."""
        if rows is not None and self.extra_axes >= 0:
            values = self.values[rows]
        elif isinstance(self.values, StoredArray):
            values = self.values.whole()
        else:
            values = self.values
        if self.extra_axes < 0:
            values = values[None]
        elif self.extra_axes > 0:
            values = values[0, ...]
        return self._converted(values, first_sample)

    def _converted(self, values: Array, first_sample: int) -> Array:
        """The values in the input's type. Floats must be finite in it, and integers must fit."""
        dtype = self.tensor.dtype
        assert dtype is not None
        if dtype.kind == "O":
            return values.astype(str).astype(object)
        with np.errstate(all="ignore"):
            converted = np.asarray(values, dtype, order="C")
        is_bad = ~np.isfinite(converted) if dtype.kind == "f" else converted != values
        if not is_bad.any():
            return converted

        position = np.unravel_index(np.argmax(is_bad), is_bad.shape)
        sample = first_sample
        if position and not self.extra_axes:
            sample += int(position[0])
        value = values[position]
        is_nan = value != value
        found = "NaN" if is_nan else value
        expected = f"finite {dtype}" if dtype.kind == "f" else dtype
        raise Error(
            f"{self.origin}: input {self.name!r}, sample {sample}: got {found}, expected {expected} values. "
            "Mend or remove that sample"
        )


def input_values(raw: RawFeed, inputs: Sequence[Tensor]) -> tuple[list[InputValues], dict[str, Any]]:
    """A raw feed's tensors, and its sequences, maps and optional values, which are passed on as they are."""
    given = by_name(raw, inputs)
    columns = [_column(tensor, given[tensor.name], raw.origin) for tensor in inputs if tensor.dtype is not None]
    passed_on = {tensor.name: given.get(tensor.name) for tensor in inputs if tensor.dtype is None}
    return columns, passed_on


def by_name(raw: RawFeed, inputs: Sequence[Tensor]) -> Mapping[str, Any]:
    """A raw feed's values by input name. Only an optional input may be missing."""
    names = [tensor.name for tensor in inputs]
    if not isinstance(raw.values, Mapping):
        return _by_position(raw.values, names, raw.origin)
    for tensor in inputs:
        is_optional = tensor.declared is not None and tensor.declared.type.HasField("optional_type")
        if tensor.name in raw.values or is_optional:
            continue
        spare = [str(key) for key in raw.values if key not in (*names, LABELS_KEY)]
        if spare:
            fix = f"Rename {nearest(tensor.name, spare, 1)} if that is it"
        else:
            fix = "Add it, or pair it with an output by --state"
        raise Error(
            f"{raw.origin}: input {tensor.name!r} is missing: got {quoted(raw.values)}, expected {quoted(names)}. {fix}"
        )
    return raw.values


def axis_name(tensor: Tensor, axis: int) -> str | None:
    """The name of a dynamic axis, if it has one. Paddle names every dynamic axis "?", which says nothing."""
    if tensor.shape is None or axis >= len(tensor.shape):
        return None
    name = tensor.shape[axis]
    return name if isinstance(name, str) and name != "?" else None


def _by_position(values: Sequence[Any], names: Sequence[str], origin: str) -> dict[str, Any]:
    if len(values) >= len(names):
        return dict(zip(names, values, strict=False))
    if isinstance(values[0], str):
        raise Error(f"{origin}: got text, expected the inputs {quoted(names)}. Give a --tokenizer")
    raise Error(
        f"{origin}: got {len(values)} unnamed array(s), expected the inputs {quoted(names)}. "
        "Give an .npz or a dict, keyed by input"
    )


def _column(tensor: Tensor, given: Any, origin: str) -> InputValues:
    where = f"{origin}: input {tensor.name!r}"
    values = stored_or_array(given, where)
    _require_convertible(values, tensor, where)
    return InputValues(tensor, values, origin, _extra_axes(values.shape, tensor, where))


def _require_convertible(values: Array | StoredArray, tensor: Tensor, where: str) -> None:
    assert tensor.dtype is not None
    if isinstance(values, StoredArray):
        values.require_no_pickle()
    if values.dtype.kind not in "biuf" and tensor.dtype.kind != "O":
        fix = "For texts, give a --tokenizer" if values.dtype.kind == "U" else "Give one numeric array per input"
        raise Error(f"{where}: got {values.dtype} values, expected {tensor.dtype}. {fix}")
    if tensor.dtype.kind == "f" and values.dtype.kind in "iu" and values.dtype.itemsize <= 2:
        raise Error(
            f"{where}: got {values.dtype}, expected {tensor.dtype}. Raw pixels or audio would give wrong scales: "
            "apply the model's preprocessing and save the result as floats"
        )


def _extra_axes(shape: tuple[int, ...], tensor: Tensor, where: str) -> int:
    """How many more leading axes the values have than the input."""
    wanted = tensor.shape
    if wanted is None:
        return 0
    if len(shape) == len(wanted) and not shapes_conflict(shape[1:], wanted[1:]):
        return 0
    if shape and not shapes_conflict(shape[1:], wanted):
        return 1
    if wanted and not shapes_conflict(shape, wanted[1:]):
        return -1
    raise Error(f"{where}: got shape {shape_text(shape)}, expected {shape_text(wanted)}. {_shape_fix(shape, tensor)}")


def stored_or_array(value: Any, where: str) -> Array | StoredArray:
    """Whatever the user gave for one input, left in its file if it is in one."""
    return value if isinstance(value, StoredArray) else as_array(value, where)


def as_array(value: Any, where: str) -> Array:
    """Whatever the user gave for one input, as an array in memory."""
    if isinstance(value, StoredArray):
        return value.whole()
    try:
        if hasattr(value, "detach"):  # a torch tensor
            value = value.detach().cpu()
        if "bfloat16" in str(getattr(value, "dtype", "")):  # numpy has no such type of its own
            value = value.float() if hasattr(value, "float") else value.astype(np.float32)
        return np.asarray(value)
    except (ValueError, TypeError) as cause:
        raise Error(f"{where}: got {type(value).__name__} ({one_line(cause)}), expected an array") from cause


def _shape_fix(shape: Sequence[int], tensor: Tensor) -> str:
    if len(shape) == tensor.rank == 4 and tensor.shape:
        for (found, wanted), order in _TRANSPOSES.items():
            transposed = [shape[axis] for axis in order]
            if not shapes_conflict(transposed[1:], tensor.shape[1:]):
                return f"The data looks {found} and the model takes {wanted}: apply transpose{order}"
    return "Give samples of the model's shape, stacked along axis 0"
