"""A model as the files that hold it."""

from pathlib import Path
from typing import BinaryIO

from onnxq.files import Writer, write_together
from onnxq.graph.external_data import point_outside
from onnxq.graph.from_proto import copy_without
from onnxq.graph.ir import Constant, Model
from onnxq.graph.load import PROTOBUF_LIMIT
from onnxq.graph.to_proto import raw_bytes, skeleton
from onnxq.graph.wire import Chunks, with_field

_ALIGNMENT = 64  # lets readers map the sidecar and use its tensors in place
_GRAPH_ALLOWANCE = 2**27  # the bytes left in the protobuf for everything but the weights


def model_writers(model: Model, path: Path, *, keeps_sidecar_name: bool = False) -> dict[Path, Writer]:
    """The writers of a model's file, and of a sidecar if the source had one or protobuf is too small."""
    weight_bytes = sum(tensor.values.nbytes for tensor in model.tensors().values() if isinstance(tensor, Constant))
    had_sidecar = len(model.files) > 1
    if had_sidecar or weight_bytes >= PROTOBUF_LIMIT - _GRAPH_ALLOWANCE:
        keeps_name = keeps_sidecar_name and len(model.files) == 2
        return _writers_with_sidecar(
            model, path, path.with_name(model.files[1].name if keeps_name else f"{path.name}.data")
        )
    return {path: lambda file: file.writelines(_chunks(model))}


def _writers_with_sidecar(model: Model, path: Path, sidecar_path: Path) -> dict[Path, Writer]:
    proto, arrays = skeleton(model, as_declared=True)
    offsets = {}
    end = 0
    for stored in proto.graph.initializer:
        if stored.name not in arrays:
            continue
        start = end + -end % _ALIGNMENT  # the next multiple
        length = len(raw_bytes(arrays[stored.name]))
        offsets[stored.name] = start
        end = start + length
        point_outside(stored, sidecar_path.name, start, length)

    def write_sidecar(file: BinaryIO) -> None:
        for name, offset in offsets.items():
            file.seek(offset)
            file.write(raw_bytes(arrays[name]).data)

    writers: dict[Path, Writer] = {}
    if offsets:
        writers[sidecar_path] = write_sidecar
    writers[path] = lambda file: file.write(proto.SerializeToString())
    return writers


def file_size(model: Model) -> int:
    """The bytes that a model takes as one file."""
    return sum(map(len, _chunks(model)))


def _chunks(model: Model) -> Chunks:
    """The bytes that protobuf would write."""
    proto, arrays = skeleton(model, as_declared=True)
    tensors: list[Chunks] = []
    for stored in proto.graph.initializer:
        if stored.name in arrays:
            values = raw_bytes(arrays[stored.name]).data
            header = copy_without(stored, "data_location", "external_data")
            tensors.append(with_field(header, "raw_data", [[values]]))
        else:
            tensors.append([stored.SerializeToString()])
    graph = with_field(proto.graph, "initializer", tensors)
    return with_field(proto, "graph", [graph])


def file_for_builder(model: Model, spare_path: Path, *, is_unedited: bool) -> Path:
    """The file that an unedited model was loaded from, or else a copy that is written to `spare_path`."""
    if is_unedited and model.files:
        return model.files[0].absolute()
    write_together(model_writers(model, spare_path))
    return spare_path
