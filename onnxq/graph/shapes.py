"""Types and shapes, as far as the graph tells them. No pass may count on a shape being known."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import helper, shape_inference

from onnxq.graph.from_proto import copy_without, described
from onnxq.graph.ir import Model, Shape, Variable
from onnxq.graph.to_proto import skeleton


def inferred_graph(proto: onnx.ModelProto, data_prop: bool = False) -> onnx.GraphProto:
    """Empty where onnx gives up on the model."""
    try:
        return shape_inference.infer_shapes(proto, data_prop=data_prop).graph
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        return onnx.GraphProto()


def infer_shapes(model: Model) -> None:
    tensors = model.tensors()
    for info in _value_infos(inferred_graph(skeleton(model, as_declared=False)[0], data_prop=True)):
        tensor = tensors.get(info.name)
        if isinstance(tensor, Variable) and tensor not in model.graph.inputs:
            dtype, tensor.shape = described(info)
            tensor.dtype = tensor.dtype if dtype is None else dtype


def mend_declared_shapes(model: Model) -> None:
    """Replace an output's stored shape where it contradicts the graph, as that makes the model invalid."""
    for graph in model.graphs():
        for tensor in graph.outputs:
            stored = None if tensor.declared is None else described(tensor.declared)[1]
            if tensor.dtype is not None and conflict(stored, tensor.shape):
                kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
                tensor.declared = helper.make_tensor_value_info(tensor.name, kind, tensor.shape)


def conflict(first: Shape | None, second: Shape | None) -> bool:
    """Whether two shapes are known to differ."""
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)
    )


def shape_text(shape: Shape | None) -> str:
    return "any shape" if shape is None else f"[{', '.join('?' if d is None else str(d) for d in shape)}]"


def _value_infos(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for infos in (graph.input, graph.value_info, graph.output):
        yield from infos
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _value_infos(attribute.g)


def unname_unequal_axes(model: Model, seen: Mapping[str, tuple[list[int], list[int]]]) -> None:
    """Axes of one name must be equal, and TensorRT refuses a model where they are not. Paddle names them all "?"."""
    axes: dict[str, list[tuple[Any, tuple[int, int]]]] = {}
    for tensor in model.graph.inputs:
        if tensor.declared is not None and tensor.name in seen:
            tensor.declared = copy_without(tensor.declared)
            for axis, *ends in zip(tensor.declared.type.tensor_type.shape.dim, *seen[tensor.name], strict=False):
                axes.setdefault(axis.dim_param, []).append((axis, (ends[0], ends[1])))
    for name, named in axes.items():
        if name and len({ends for _, ends in named}) > 1:
            for axis, _ in named:
                axis.ClearField("dim_param")
