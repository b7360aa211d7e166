"""Reading a model from a file or a ModelProto, with a plain reason when that fails."""

import math
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from onnxq.errors import Error, raise_if_out_of_memory
from onnxq.files import PathLike
from onnxq.graph.from_proto import copy_without, from_proto
from onnxq.graph.ir import Model
from onnxq.graph.wire import IN_PLACE, parse_without_weights
from onnxq.numerics.arrays import Array

ModelSource = PathLike | onnx.ModelProto
PROTOBUF_LIMIT = 2**31 - 1

_SIGNATURES = {
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull` to fetch the file"),
    b"PK\x03\x04": ("a zip archive, such as a PyTorch or Keras checkpoint", "Export it to ONNX first"),
    b"\x80": ("a pickle, such as a PyTorch checkpoint", "Export it to ONNX first"),
    b"\x93NUMPY": ("a NumPy array", "Give the model first, and the samples with --data"),
    b"\x89HDF": ("an HDF5 file, such as a Keras checkpoint", "Export it to ONNX first"),
    b"<": ("a web page", "Download the model again from its raw address"),
}


def load(source: ModelSource, label: str = "the model") -> Model:
    """The model in a file or a ModelProto, which is never changed. `label` is what messages call a ModelProto."""
    if isinstance(source, onnx.ModelProto):
        if not source.graph.output:
            raise Error(f"{label}: got a ModelProto with no outputs, expected a complete ONNX model")
        return from_proto(source, _Sidecars(None, label).read, label)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"{label}: got {type(source).__name__}, expected a path or an onnx.ModelProto")
    path = Path(source)
    (proto, own), sidecars = _parse(path), _Sidecars(path, str(path))

    def read(stored: onnx.TensorProto) -> Array:
        # A copy, as the model's own file may be replaced while its weights are still in use.
        return _values(stored, own).copy() if _entries(stored).get("location") == IN_PLACE else sidecars.read(stored)

    model = from_proto(proto, read, str(path))
    model.files = [path, *sidecars.mapped]
    model.mapped = [content for content in sidecars.mapped.values() if isinstance(content, mmap.mmap)]
    return model


def model_files(path: Path) -> list[Path]:
    """A model's file and its sidecars, found without reading a weight."""
    sidecars = _Sidecars(path, str(path))

    def note(stored: onnx.TensorProto) -> Array:
        if (location := _entries(stored).get("location", "")) != IN_PLACE:
            sidecars.mapped[sidecars.locate(location)] = b""
        return np.zeros(0, np.float32)

    from_proto(_parse(path)[0], note, str(path))
    return [path, *sidecars.mapped]


def release_sidecars(model: Model) -> None:
    """Give the memory of a model's mapped sidecars back. A weight that is used again is read again."""
    for content in model.mapped if sys.platform != "win32" else ():
        content.madvise(mmap.MADV_DONTNEED)


def _parse(path: Path) -> tuple[onnx.ModelProto, mmap.mmap | bytes]:
    try:
        with path.open("rb") as file:
            head = file.read(32)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if head else b""
        for signature, (found, fix) in _SIGNATURES.items():
            if head.startswith(signature):
                raise Error(f"{path}: got {found}, expected an ONNX model. {fix}")
        if path.stat().st_size > PROTOBUF_LIMIT:
            raise Error(f"{path}: got over 2 GB, expected at most that in one ONNX file. Export it with external data")
        proto = parse_without_weights(memoryview(content))
    except OSError as cause:
        raise_if_out_of_memory(cause)
        raise Error(f"{path}: {cause.strerror}; expected an ONNX model file") from cause
    except DecodeError as cause:
        raise_if_out_of_memory(cause)
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        found = "a truncated or damaged file, or another format" if head else "an empty file"
        raise Error(f"{path}: got {found}, expected an ONNX model. Export or download it again")
    return proto, content


def _entries(stored: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in stored.external_data}


def _span(stored: onnx.TensorProto) -> tuple[int, int, bool]:
    """Where its bytes start and end, and whether they are numpy's: ONNX packs some types several to a byte."""
    entries = _entries(stored)
    plain_length = math.prod(stored.dims) * helper.tensor_dtype_to_np_dtype(stored.data_type).itemsize
    start, length = int(entries.get("offset", 0)), int(entries.get("length", plain_length))
    return start, start + length, length == plain_length


def _values(stored: onnx.TensorProto, content: mmap.mmap | bytes) -> Array:
    start, end, is_plain = _span(stored)
    if is_plain:
        dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
        return np.frombuffer(content, dtype, math.prod(stored.dims), start).reshape(tuple(stored.dims))
    packed = copy_without(stored, "data_location", "external_data")
    packed.raw_data = content[start:end]
    return numpy_helper.to_array(packed)


class _Sidecars:
    """External data, mapped rather than read, so that only the weights in use take memory."""

    def __init__(self, model_path: Path | None, label: str) -> None:
        self._model_path = model_path
        self._label = label
        self.mapped: dict[Path, mmap.mmap | bytes] = {}

    def read(self, stored: onnx.TensorProto) -> Array:
        path = self.locate(_entries(stored).get("location", ""))
        if path not in self.mapped:
            try:
                with path.open("rb") as file:
                    empty = not path.stat().st_size
                    self.mapped[path] = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as cause:
                raise_if_out_of_memory(cause)
                raise Error(
                    f"{self._label}: its weights are in the sidecar {path}: {cause.strerror}. Put it beside the model"
                ) from cause
        content, end = self.mapped[path], _span(stored)[1]
        if end > len(content):
            raise Error(f"{path} is truncated: got {len(content)} bytes, expected {end} or more. Copy it again")
        values = _values(stored, content)
        return values if values.flags.aligned else values.copy()

    def locate(self, location: str) -> Path:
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
