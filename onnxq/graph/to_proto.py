"""From a `Model` to ONNX's protobuf: whole, or as a skeleton whose large tensors stay outside as arrays."""

import copyreg
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from onnxq.graph.body_constants import body_constants
from onnxq.graph.from_proto import from_proto
from onnxq.graph.ir import Constant, Graph, Model, Tensor
from onnxq.numerics.arrays import Array

# Shape inference reads the values of small tensors, so those stay inside a skeleton.
_LARGEST_INLINE_BYTES = 2048


def to_proto(model: Model) -> onnx.ModelProto:
    """The whole model as a ModelProto."""
    proto, arrays = skeleton(model, as_declared=True)
    for stored in proto.graph.initializer:
        if stored.name in arrays:
            stored.ClearField("data_location")
            stored.ClearField("external_data")
            stored.raw_data = raw_bytes(arrays[stored.name]).tobytes()
    return proto


def skeleton(model: Model, as_declared: bool) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A proto that is quick to copy and never near protobuf's 2 GB limit, and the arrays that it leaves out.

    Without `as_declared`, outputs have no shapes, so that wrong stored ones cannot mislead inference or a session.
    """
    model.tidy()
    proto = onnx.ModelProto()
    proto.CopyFrom(model.header)
    written: dict[Graph, onnx.GraphProto] = {}
    _write_graph(model.graph, proto.graph, as_declared, written)
    bodies = body_constants(model)
    arrays = {}
    for name, tensor in model.tensors().items():
        if not isinstance(tensor, Constant):
            if tensor.sparse is not None:
                proto.graph.sparse_initializer.append(tensor.sparse)
                proto.graph.sparse_initializer[-1].values.name = name
        elif tensor in bodies:
            written[bodies[tensor]].initializer.append(numpy_helper.from_array(tensor.values, name))
        elif _stays_outside(tensor.values):
            arrays[name] = tensor.values
            # The location is a placeholder. Readers of a skeleton find the array by the tensor's name.
            stored = proto.graph.initializer.add(name=name, dims=tensor.values.shape)
            stored.data_type = helper.np_dtype_to_tensor_dtype(tensor.values.dtype)
            stored.data_location = onnx.TensorProto.EXTERNAL
            stored.external_data.add(key="location", value=f"memory{len(arrays)}")
        else:
            proto.graph.initializer.append(numpy_helper.from_array(tensor.values, name))
    return proto, arrays


def from_skeleton(proto: onnx.ModelProto, arrays: dict[str, Array], origin: Model) -> Model:
    """Read back a skeleton of `origin` that one of onnx's own tools has rewritten."""
    model = from_proto(proto, lambda stored: arrays[stored.name], origin.label)
    model.files = origin.files
    aliases = {node.name: node.aliases for node in origin.nodes()}
    for node in model.nodes():
        node.aliases = aliases.get(node.name, node.aliases)
    return model


def is_numpy_type(values: Array) -> bool:
    """Whether an array's type is numpy's own, as FP8 and int4 are not."""
    return values.dtype.type.__module__ == "numpy"  # `isbuiltin` does not survive pickling


def raw_bytes(values: Array) -> Array:
    """An array's bytes as ONNX stores them, which packs the narrowest types several to a byte."""
    if is_numpy_type(values):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return np.frombuffer(numpy_helper.from_array(values).raw_data, np.uint8)


def _stays_outside(values: Array) -> bool:
    """Whether a skeleton leaves an array out: a large one, unless it holds strings or complex numbers."""
    return values.nbytes > _LARGEST_INLINE_BYTES and values.dtype.kind not in "OSUc"


def _write_graph(graph: Graph, proto: onnx.GraphProto, as_declared: bool, protos: dict[Graph, onnx.GraphProto]) -> None:
    """Write a graph without its constants. `protos` gets it and each of its bodies."""
    protos[graph] = proto
    if graph.notes is not None:
        proto.MergeFrom(graph.notes)
    proto.name = graph.name
    proto.input.extend(_value_info(tensor, as_declared, with_shape=True) for tensor in graph.inputs)
    proto.output.extend(_value_info(tensor, as_declared, with_shape=False) for tensor in graph.outputs)
    for node in graph.nodes:
        written = proto.node.add(name=node.name, op_type=node.op, domain=node.domain or None)
        written.input.extend(tensor.name for tensor in node.inputs)
        written.output.extend(tensor.name for tensor in node.outputs)
        if node.notes is not None:
            written.MergeFrom(node.notes)
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                attribute = written.attribute.add(name=name, type=AttributeProto.GRAPH)
                _write_graph(value, attribute.g, as_declared, protos)
            else:
                _write_attribute(name, value, written.attribute.add())
        if node.domain:  # inference cannot see through a custom op, but can go on from its outputs' types
            typed = [tensor for tensor in node.outputs if tensor.dtype is not None and not tensor.is_output]
            proto.value_info.extend(_value_info(tensor, as_declared, with_shape=False) for tensor in typed)


def _write_attribute(name: str, value: Any, proto: AttributeProto) -> None:
    if isinstance(value, AttributeProto):
        proto.CopyFrom(value)
    elif isinstance(value, str):
        proto.CopyFrom(helper.make_attribute(name, value.encode(errors="surrogateescape")))
    else:
        attr_type = AttributeProto.INTS if value == [] else None  # onnx cannot infer the type of an empty list
        proto.CopyFrom(helper.make_attribute(name, value, attr_type=attr_type))


def _value_info(tensor: Tensor, as_declared: bool, with_shape: bool) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto()
    if tensor.declared is not None and (as_declared or tensor.dtype is None):
        info.CopyFrom(tensor.declared)
    elif tensor.dtype is not None:
        shape = tensor.shape if with_shape else None
        info = helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
    info.name = tensor.name
    return info


def _unpickled(content: bytes, arrays: dict[str, Array], label: str, types: dict[str, Any]) -> Model:
    model = from_proto(onnx.load_model_from_string(content), lambda stored: arrays[stored.name], label)
    for name, tensor in model.tensors().items():
        if name in types:
            tensor.dtype, tensor.shape = types[name]
    return model


def _pickled(model: Model) -> tuple[Any, ...]:
    """For a cluster's workers. Linked nodes would overflow the stack of pickle's own walk."""
    proto, arrays = skeleton(model, as_declared=True)
    variables = (tensor for tensor in model.tensors().values() if not isinstance(tensor, Constant))
    types = {tensor.name: (tensor.dtype, tensor.shape) for tensor in variables}
    return _unpickled, (proto.SerializeToString(), arrays, model.label, types)


copyreg.pickle(Model, _pickled)
