"""Finding the tensors that carry an attention mask.

A mask hides a position with a huge negative number. If that overflows to -inf on its way to a Softmax or a comparison,
the result is the same, so it is no fault.
"""

from collections.abc import Iterable, Mapping

import onnx
from onnx import numpy_helper

from onnxq.graph.ir import Constant, Graph, Model, Node, Tensor
from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.passes.collect import SAME_VALUES
from onnxq.passes.overflow.ranges import Range, run_time_tensors

_LEAST_MASK = 6e4
_COPYING = ("Cast", "CastLike", "Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad", "Trilu", "Where")
_CARRYING_MASKS = (*SAME_VALUES, *_COPYING, "ScatterND", "Add", "Sum", "Sub", "Mul", "Div", "Min", "Max", "Clip")
_TAKING_MASKS = ("Softmax", "LogSoftmax", "Sigmoid", "Exp", "ReduceMax", "ArgMax", "TopK", "Equal", "Less", "Greater")
"""To these, -inf means the same as a large negative number."""


def harmless_masks(model: Model, ranges: Mapping[str, Range]) -> set[Tensor]:
    """The tensors that carry a mask's huge negative value, and only to where -inf does no harm."""
    tensors = run_time_tensors(model.graph)
    masks: set[Tensor] = set()
    for tensor, graph in tensors.items():
        if _carries_mask(tensor, graph, masks, ranges):
            masks.add(tensor)
    for tensor in reversed(tensors):
        if tensor in masks and not all(_takes_infinity(node, tensor, masks) for node in tensor.readers):
            masks.remove(tensor)
    return masks


def _carries_mask(tensor: Tensor, graph: Graph, masks: set[Tensor], ranges: Mapping[str, Range]) -> bool:
    """Whether a tensor may hold a mask's value, given the `masks` that come before it."""
    producer = tensor.producer
    if producer is None and graph.owner is not None:  # a body's input
        return _any_mask(graph.owner.inputs, masks)
    if producer is None:  # the model's input
        return tensor.name in ranges and ranges[tensor.name].below.largest(with_infinity=True) >= _LEAST_MASK
    if producer.bodies:
        return any(_any_mask(body.outputs, masks) for body in producer.bodies)
    if producer.kind == "ConstantOfShape":
        value = producer.attrs.get("value")
        return isinstance(value, onnx.AttributeProto) and _is_huge(numpy_helper.to_array(value.t))
    return producer.kind in _CARRYING_MASKS and _any_mask(producer.inputs, masks)


def _any_mask(tensors: Iterable[Tensor], masks: set[Tensor]) -> bool:
    return any(_is_huge(tensor.values) if isinstance(tensor, Constant) else tensor in masks for tensor in tensors)


def _is_huge(values: Array) -> bool:
    return values.dtype.kind == "f" and float(largest_magnitude(values)) >= _LEAST_MASK


def _takes_infinity(node: Node, mask: Tensor, masks: set[Tensor]) -> bool:
    """Whether -inf in the mask does no harm to a node that reads it, nor to what follows."""
    if node.kind in _TAKING_MASKS or node.op.endswith("Attention") or node.bodies:
        return True
    if node.kind == "Mul" and not isinstance(node.other_input(mask), Constant):  # 0 * inf is NaN
        return False
    return all(tensor in masks for tensor in node.outputs)
