"""Reading a model from a file or a ModelProto, with a plain reason when that fails."""

import mmap
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxq.errors import Error, raise_if_out_of_memory
from onnxq.files import PathLike
from onnxq.graph.external_data import Content, Sidecars, location_of, values_in
from onnxq.graph.from_proto import from_proto
from onnxq.graph.ir import Model
from onnxq.graph.spill import note_mapped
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
        return from_proto(source, Sidecars(None, label).read, label)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"{label}: got {type(source).__name__}, expected a path or an onnx.ModelProto")
    path = Path(source)
    if os.path.isdir(path):  # noqa: PTH112  (Path's raises for a long name)
        raise Error(f"{path}: got a folder, which only quantize, compare, bench and check take. Give its .onnx file")
    proto, own_content = _parse(path)
    sidecars = Sidecars(path, str(path))

    def read(stored: onnx.TensorProto) -> Array:
        if location_of(stored) != IN_PLACE:
            return sidecars.read(stored)
        # A copy, as the model's own file may be replaced while its weights are still in use.
        return values_in(own_content, stored).copy()

    model = from_proto(proto, read, str(path))
    model.files = [path, *sidecars.mapped]
    for content in sidecars.mapped.values():
        if isinstance(content, mmap.mmap):
            note_mapped(content)
    return model


def outline(path: Path) -> onnx.ModelProto:
    """A file's proto without its large weights."""
    return _parse(path)[0]


def model_files(path: Path) -> list[Path]:
    """A model's file and its sidecars, found without reading a weight."""
    sidecars = Sidecars(path, str(path))
    found: dict[Path, None] = {}

    def note_sidecar(stored: onnx.TensorProto) -> Array:
        location = location_of(stored)
        if location != IN_PLACE:
            found[sidecars.locate(location)] = None
        return np.zeros(0, np.float32)

    proto, _ = _parse(path)
    from_proto(proto, note_sidecar, str(path))
    return [path, *found]


def _parse(path: Path) -> tuple[onnx.ModelProto, Content]:
    """A file's proto without its large weights, and the file's content, in which those still lie."""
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
