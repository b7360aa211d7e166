"""Tensors whose bytes lie outside a model's protobuf. A file that holds such bytes is a sidecar."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.errors import Error, raise_if_out_of_memory
from onnxq.graph.from_proto import copy_without
from onnxq.numerics.arrays import Array

Content = mmap.mmap | bytes
"""A file's bytes. An empty file cannot be mapped."""


def location_of(stored: onnx.TensorProto) -> str:
    """The path of a tensor's sidecar, as the model has it."""
    return _entries(stored).get("location", "")


def point_outside(stored: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Record in a tensor that its bytes are at this place in a file."""
    stored.data_location = onnx.TensorProto.EXTERNAL
    stored.ClearField("external_data")
    stored.external_data.add(key="location", value=location)
    stored.external_data.add(key="offset", value=str(offset))
    stored.external_data.add(key="length", value=str(length))


def values_in(content: Content, stored: onnx.TensorProto) -> Array:
    """A tensor's values. They are a view of `content`, unless they must be unpacked."""
    span = _span(stored)
    if span.is_packed:
        packed = copy_without(stored, "data_location", "external_data")
        packed.raw_data = content[span.start : span.end]
        return numpy_helper.to_array(packed)
    dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
    flat = np.frombuffer(content, dtype, count=math.prod(stored.dims), offset=span.start)
    return flat.reshape(tuple(stored.dims))


class Sidecars:
    """A model's external data, mapped rather than read, so that only the weights in use take memory."""

    def __init__(self, model_path: Path | None, label: str) -> None:
        self._model_path = model_path
        self._label = label
        self.mapped: dict[Path, Content] = {}

    def read(self, stored: onnx.TensorProto) -> Array:
        """The values of a tensor that is in a sidecar."""
        path = self.locate(location_of(stored))
        if path not in self.mapped:
            self.mapped[path] = self._map(path)
        content = self.mapped[path]
        end = _span(stored).end
        if end > len(content):
            raise Error(f"{path} is truncated: got {len(content)} bytes, expected {end} or more. Copy it again")
        values = values_in(content, stored)
        return values if values.flags.aligned else values.copy()

    def locate(self, location: str) -> Path:
        """The path of a sidecar, which must be inside the model's folder."""
        if self._model_path is None:
            raise Error(
                f"{self._label}: its weights are in the sidecar {location!r}, not loaded. Give the model's path"
            )
        path = self._model_path.parent / location
        # A download cache links both the model and its sidecar into one other folder.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        if not any(path.resolve().is_relative_to(folder) for folder in folders):
            raise Error(
                f"{self._label}: got the sidecar path {location!r}, expected one inside the model's folder. "
                "Save the model again with its data beside it"
            )
        return path

    def _map(self, path: Path) -> Content:
        try:
            with path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        except OSError as cause:
            raise_if_out_of_memory(cause)
            raise Error(
                f"{self._label}: its weights are in the sidecar {path}: {cause.strerror}. Put it beside the model"
            ) from cause


@dataclass(frozen=True)
class _Span:
    """Where a tensor's bytes are in their file."""

    start: int
    end: int
    is_packed: bool
    """Whether their layout differs from numpy's: ONNX packs the narrowest types several to a byte."""


def _span(stored: onnx.TensorProto) -> _Span:
    entries = _entries(stored)
    numpy_length = math.prod(stored.dims) * helper.tensor_dtype_to_np_dtype(stored.data_type).itemsize
    start = int(entries.get("offset", 0))
    length = int(entries.get("length", numpy_length))
    return _Span(start, start + length, is_packed=length != numpy_length)


def _entries(stored: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in stored.external_data}
