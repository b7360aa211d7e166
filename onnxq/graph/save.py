"""A model as the files that hold it."""

from pathlib import Path
from typing import BinaryIO

from onnxq.files import Writer, write_together
from onnxq.graph.body_constants import body_constants
from onnxq.graph.external_data import point_outside
from onnxq.graph.from_proto import copy_without
from onnxq.graph.ir import Constant, Model
from onnxq.graph.load import PROTOBUF_LIMIT
from onnxq.graph.to_proto import raw_bytes, skeleton
from onnxq.graph.wire import Chunks, with_field

_ALIGNMENT = 64  # lets readers map the sidecar and use its tensors in place
_LEAST_SAVED_BYTES = 1 << 20
_GRAPH_ALLOWANCE = 2**27  # the bytes left in the protobuf for everything but the weights


def model_writers(model: Model, path: Path, *, keeps_sidecar_name: bool = False) -> dict[Path, Writer]:
    """The writers of a model's file, and of a sidecar if the source had one or protobuf is too small.

    Only a sidecar can hold one array for several tensors, so a model gets one too if that saves much.
    """
    weight_bytes = sum(tensor.values.nbytes for tensor in model.tensors().values() if isinstance(tensor, Constant))
    had_sidecar = len(model.files) > 1
    if had_sidecar or _repeated_bytes(model) or weight_bytes >= PROTOBUF_LIMIT - _GRAPH_ALLOWANCE:
        keeps_name = keeps_sidecar_name and len(model.files) == 2
        return _writers_with_sidecar(
            model, path, path.with_name(model.files[1].name if keeps_name else f"{path.name}.data")
        )
    return {path: lambda file: file.writelines(_chunks(model))}


def _writers_with_sidecar(model: Model, path: Path, sidecar_path: Path) -> dict[Path, Writer]:
    proto, arrays = skeleton(model, as_declared=True)
    offsets = {}
    starts: dict[int, int] = {}  # by the array's identity
    end = 0
    for stored in proto.graph.initializer:
        if stored.name not in arrays:
            continue
        values = arrays[stored.name]
        length = len(raw_bytes(values))
        if id(values) not in starts:
            starts[id(values)] = offsets[stored.name] = end + -end % _ALIGNMENT  # the next multiple
            end = offsets[stored.name] + length
        point_outside(stored, sidecar_path.name, starts[id(values)], length)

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
    """The bytes that a model takes, with any sidecar."""
    return sum(map(len, _chunks(model))) - _repeated_bytes(model)


def _repeated_bytes(model: Model) -> int:
    """What storing once each array that the branches of an If share would save, or 0 if that is little."""
    in_bodies = body_constants(model)
    readers_in_branches = [node for node in model.nodes() if node.graph.owner is not None]
    constants = {tensor for node in readers_in_branches for tensor in node.inputs if isinstance(tensor, Constant)}
    arrays = [tensor.values for tensor in constants if tensor not in in_bodies]
    distinct = {id(values): values for values in arrays}
    if len(distinct) == len(arrays):
        return 0
    saved = sum(len(raw_bytes(values)) for values in arrays) - sum(len(raw_bytes(one)) for one in distinct.values())
    return saved if saved >= _LEAST_SAVED_BYTES else 0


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
