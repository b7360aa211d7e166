"""Types and shapes, as far as the graph tells them. No pass may count on a shape being known."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import helper, shape_inference

from onnxq.errors import raise_if_out_of_memory
from onnxq.graph.from_proto import copy_without, type_and_shape
from onnxq.graph.ir import Model, Shape, Tensor, Variable
from onnxq.graph.to_proto import skeleton


def infer_shapes(model: Model) -> None:
    """Set the types and shapes that onnx can infer. Where it gives up, they stay as they are."""
    for tensor, (dtype, shape) in inferred_types(model).items():
        tensor.shape = shape
        if dtype is not None:
            tensor.dtype = dtype


def inferred_types(model: Model) -> dict[Tensor, tuple[Any, Shape | None]]:
    """The type and the shape that onnx infers for each tensor that a node makes."""
    try:
        inferred = shape_inference.infer_shapes(skeleton(model, as_declared=False)[0], data_prop=True)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError) as cause:
        raise_if_out_of_memory(cause)
        return {}
    tensors = {
        name: tensor
        for name, tensor in model.tensors().items()
        if isinstance(tensor, Variable) and tensor not in model.graph.inputs
    }
    return {tensors[info.name]: type_and_shape(info) for info in _value_infos(inferred.graph) if info.name in tensors}


def correct_declared_shapes(model: Model) -> None:
    """Replace an output's stored shape where it contradicts the graph, as that makes the model invalid."""
    for graph in model.graphs():
        for tensor in graph.outputs:
            stored = None if tensor.declared is None else type_and_shape(tensor.declared)[1]
            if tensor.dtype is not None and shapes_conflict(stored, tensor.shape):
                kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
                tensor.declared = helper.make_tensor_value_info(tensor.name, kind, tensor.shape)


def shapes_conflict(first: Shape | None, second: Shape | None) -> bool:
    """Whether two shapes are known to differ."""
    if first is None or second is None:
        return False
    if len(first) != len(second):
        return True
    lengths = zip(first, second, strict=True)
    return any(isinstance(left, int) and isinstance(right, int) and left != right for left, right in lengths)


def shape_text(shape: Shape | None) -> str:
    """A shape as messages show it."""
    if shape is None:
        return "any shape"
    lengths = ("?" if length is None else str(length) for length in shape)
    return f"[{', '.join(lengths)}]"


def _value_infos(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for infos in (graph.input, graph.value_info, graph.output):
        yield from infos
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _value_infos(attribute.g)


def clear_conflicting_axis_names(model: Model, seen: Mapping[str, tuple[list[int], list[int]]]) -> None:
    """Remove the name from input axes that share it but had different lengths.

    Axes of one name must be equal, and TensorRT refuses a model where they are not. Paddle names them all "?".
    """
    axes: list[onnx.TensorShapeProto.Dimension] = []
    ranges_by_name: dict[str, set[tuple[int, int]]] = {}
    for tensor in model.graph.inputs:
        if tensor.declared is not None and tensor.name in seen:
            tensor.declared = copy_without(tensor.declared)
            declared_axes = tensor.declared.type.tensor_type.shape.dim
            least_shape, greatest_shape = seen[tensor.name]
            for axis, least, greatest in zip(declared_axes, least_shape, greatest_shape, strict=False):
                axes.append(axis)
                ranges_by_name.setdefault(axis.dim_param, set()).add((least, greatest))
    for axis in axes:
        if axis.dim_param and len(ranges_by_name[axis.dim_param]) > 1:
            axis.ClearField("dim_param")
