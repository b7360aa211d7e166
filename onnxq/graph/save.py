"""A model as the files that hold it."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from onnxq.files import Writer
from onnxq.graph.from_proto import copy_without
from onnxq.graph.ir import Constant, Model
from onnxq.graph.load import PROTOBUF_LIMIT
from onnxq.graph.to_proto import skeleton
from onnxq.graph.wire import Pieces, with_field

_ALIGNMENT = 64  # lets readers map the sidecar and use its tensors in place
_GRAPH_ALLOWANCE = 2**27


def sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def weight_bytes(model: Model) -> int:
    return sum(tensor.values.nbytes for tensor in model.tensors().values() if isinstance(tensor, Constant))


def model_writers(model: Model, path: Path) -> dict[Path, Writer]:
    """One file, with a sidecar if the source had one or the weights do not fit in a protobuf."""
    if len(model.files) <= 1 and weight_bytes(model) < PROTOBUF_LIMIT - _GRAPH_ALLOWANCE:
        return {path: lambda file: file.writelines(_pieces(model))}

    proto, arrays = skeleton(model, as_declared=True)
    offsets, end = {}, 0
    for stored in proto.graph.initializer:
        if stored.name in arrays:
            offsets[stored.name] = end + -end % _ALIGNMENT
            length = arrays[stored.name].nbytes
            end = offsets[stored.name] + length
            stored.ClearField("external_data")
            for key, value in (("location", sidecar_path(path).name), ("offset", end - length), ("length", length)):
                stored.external_data.add(key=key, value=str(value))

    def write_sidecar(file: BinaryIO) -> None:
        for name, offset in offsets.items():
            file.seek(offset)
            file.write(np.ascontiguousarray(arrays[name]).data)

    sidecar: dict[Path, Writer] = {sidecar_path(path): write_sidecar} if offsets else {}
    return {**sidecar, path: lambda file: file.write(proto.SerializeToString())}


def _pieces(model: Model) -> Pieces:
    """The bytes that protobuf would write."""
    proto, arrays = skeleton(model, as_declared=True)
    tensors: list[Pieces] = []
    for stored in proto.graph.initializer:
        if stored.name in arrays:
            values = np.ascontiguousarray(arrays[stored.name]).data.cast("B")
            tensors.append(with_field(copy_without(stored, "data_location", "external_data"), "raw_data", [[values]]))
        else:
            tensors.append([stored.SerializeToString()])
    return with_field(proto, "graph", [with_field(proto.graph, "initializer", tensors)])
