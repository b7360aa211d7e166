"""The rules of form that hold for every target. TensorRT builds some breaches, and then computes wrong results."""

from collections.abc import Iterator

import numpy as np

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node
from onnxq.graph.layers import INTEGER_OPS, LAYER_OPS, QUANTIZER_OPS, Layer
from onnxq.graph.quantizers import dequantizer_of, quantizer_format, quantizer_input, quantizer_of, unquantized
from onnxq.numerics.arrays import Array
from onnxq.results.findings import Finding, error, warning
from onnxq.storage.metadata import read_metadata
from onnxq.targets.base import Target

_FIRST_HALF_OPSET = 19
_FIRST_PER_AXIS_OPSET = 13
_FIRST_OPSETS = {"fp8": 19, "int4": 21}


def form_findings(model: Model, target: Target) -> Iterator[Finding]:
    """The breaches in a model's opset, its ops, and the scales of its Q/DQ nodes."""
    if model.opset not in target.opsets:
        wanted = f"{target.opsets[0]} to {target.opsets[-1]}"
        yield error("opset", None, f"got opset {model.opset}, expected {wanted}", "Quantize it for this target")
    nodes = model.nodes()
    for node in nodes:
        if refusal := target.refuses(node):
            yield refusal
            continue
        yield from target.op_findings(node)
        if node.op in QUANTIZER_OPS:
            yield from _quantizer_findings(node, model.opset, target)
        elif node.kind in LAYER_OPS:
            yield from _layer_findings(node, target)
    is_quantized = any(node.op in (*QUANTIZER_OPS, *INTEGER_OPS, "MatMulNBits") for node in nodes)
    if not is_quantized and read_metadata(model).get("format") != "fp16":
        yield warning("no-quantizers", None, "the model has no Q/DQ nodes, so everything runs in float", "Quantize it")


def _quantizer_findings(node: Node, opset: int, target: Target) -> Iterator[Finding]:
    scale, zero_point = node.constant(1), node.constant(2)
    if scale is None:
        yield error("scale", node, "its scale is computed at run time", "Make the scale a constant")
        return
    if not (np.isfinite(scale) & (scale > 0)).all() or not scale.size:
        yield error("scale", node, "its scale is not positive and finite", "Calibrate the tensor again")
    if scale.dtype != FLOAT32 and (scale.dtype != FLOAT16 or opset < _FIRST_HALF_OPSET):
        fix = f"Use float32 scales, or float16 ones from opset {_FIRST_HALF_OPSET} on"
        yield error("scale-type", node, f"its scale is {scale.dtype} in opset {opset}", fix)
    if node.input(2) is not None and zero_point is None:
        yield error("zero-point", node, "its zero point is computed at run time", "Make it a constant")
    if zero_point is not None and zero_point.shape != scale.shape:
        shapes = f"got a zero point of shape {list(zero_point.shape)}, expected the scale's, {list(scale.shape)}"
        yield error("zero-point", node, shapes, "Give both one shape")
    least = _FIRST_OPSETS.get(name := quantizer_format(node), 0)
    if opset < least and not node.domain:
        yield error("opset", node, f"opset {opset} has no {name.upper()}", f"Use opset {least} or later")
    if scale.ndim == 1 and scale.size > 1 and not node.attrs.get("block_size"):
        yield from _per_channel_findings(node, scale, opset)
    if node.op == "DequantizeLinear" and (first := quantizer_of(node)) is not None and not _agree(first, node):
        message = f"its scale, zero point or axis differs from that of {first.name!r}, the Q before it"
        yield error("pair", node, message, "Give a Q and its DQ the same ones")
    yield from target.quantizer_findings(node, scale)


def _per_channel_findings(node: Node, scale: Array, opset: int) -> Iterator[Finding]:
    values, axis = quantizer_input(node), node.attrs.get("axis", 1)
    if not isinstance(values, Constant):
        yield error("activation", node, f"the activation {values.name!r} has a scale per channel", "Use one in all")
        return
    if node.inputs[0].shape is not None and node.inputs[0].dim(axis) != scale.size:
        message = f"got {scale.size} scales, expected the length of axis {axis} of {list(node.inputs[0].shape)}"
        yield error("weight-axis", node, message, "Set axis to that of the output channels")
    if opset < _FIRST_PER_AXIS_OPSET:
        yield error("opset", node, f"opset {opset} has no scale per channel", "Use opset 13 or later")


def _layer_findings(node: Node, target: Target) -> Iterator[Finding]:
    sources = [dequantizer_of(tensor) for tensor in node.inputs[:2]]
    types = {str(source.inputs[1].dtype) for source in sources if source and source.constant(1) is not None}
    if len(types) > 1:
        message = f"its operands' scales are {' and '.join(sorted(types))}"
        yield error("scale-type", node, message, "Give the activation's and the weight's one type")
    for index, source in enumerate(sources):
        scale = None if source is None else source.constant(1)
        if source and scale is not None and scale.ndim == 1 < scale.size and isinstance(unquantized(source), Constant):
            yield from _axis_findings(Layer(node, index), source, target)


def _axis_findings(layer: Layer, source: Node, target: Target) -> Iterator[Finding]:
    assert layer.weight_index is not None
    node, rank = layer.node, unquantized(source).rank or 1
    axis, between = source.attrs.get("axis", 1) % rank, []
    maker = node.inputs[layer.weight_index].producer
    while maker is not None and maker is not source:
        between.append(maker)
        maker = maker.inputs[0].producer
    for step in reversed(between):
        if step.kind == "Transpose":
            axis = list(step.attrs.get("perm", range(rank)[::-1])).index(axis)
        elif step.kind not in ("Identity", "Cast"):
            return
    yield from target.weight_axis_findings(layer, axis, rank)


def _agree(first: Node, second: Node) -> bool:
    scales = [node.constant(1) for node in (first, second)]
    if scales[0] is None or scales[1] is None:
        return True
    zeros = [0 if (point := node.constant(2)) is None else point.astype(np.float32) for node in (first, second)]
    rank = first.inputs[0].rank or 99
    same_axis = scales[0].size == 1 or first.attrs.get("axis", 1) % rank == second.attrs.get("axis", 1) % rank
    same_scale = np.array_equal(scales[0].reshape(-1), scales[1].reshape(-1), equal_nan=True)
    return same_axis and same_scale and np.array_equal(np.unique(zeros[0]), np.unique(zeros[1]))
