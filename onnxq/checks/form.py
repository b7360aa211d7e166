"""The rules of form that hold for every target. TensorRT builds some breaches, and then computes wrong results."""

from collections.abc import Iterator

import numpy as np

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node
from onnxq.graph.layers import INTEGER_OPS, LAYER_OPS, QUANTIZER_OPS, Layer
from onnxq.graph.quantizers import operand_dequantizers, quantizer_encoding, quantizer_input, quantizer_of, unquantized
from onnxq.numerics.arrays import Array
from onnxq.results.findings import Finding, error, warning
from onnxq.storage.metadata import read_metadata
from onnxq.targets.base import Target

_FIRST_HALF_OPSET = 19
_FIRST_PER_AXIS_OPSET = 13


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
    scale = node.constant(1)
    zero_point = node.constant(2)
    if scale is None:
        yield error("scale", node, "its scale is computed at run time", "Make the scale a constant")
        return
    if not (np.isfinite(scale) & (scale > 0)).all() or not scale.size:
        yield error("scale", node, "its scale is not positive and finite", "Calibrate the tensor again")
    scale_types = (FLOAT32, FLOAT16) if opset >= _FIRST_HALF_OPSET else (FLOAT32,)
    if scale.dtype not in scale_types:
        fix = f"Use float32 scales, or float16 ones from opset {_FIRST_HALF_OPSET} on"
        yield error("scale-type", node, f"its scale is {scale.dtype} in opset {opset}", fix)
    if node.input(2) is not None and zero_point is None:
        yield error("zero-point", node, "its zero point is computed at run time", "Make it a constant")
    if zero_point is not None and zero_point.shape != scale.shape:
        shapes = f"got a zero point of shape {list(zero_point.shape)}, expected the scale's, {list(scale.shape)}"
        yield error("zero-point", node, shapes, "Give both one shape")
    encoding = quantizer_encoding(node)
    if opset < encoding.first_opset and not node.domain:
        fix = f"Use opset {encoding.first_opset} or later"
        yield error("opset", node, f"opset {opset} has no {encoding.name.upper()}", fix)
    if scale.ndim == 1 and scale.size > 1 and not node.attrs.get("block_size"):
        yield from _per_channel_findings(node, scale, opset)
    quantizer = quantizer_of(node) if node.op == "DequantizeLinear" else None
    if quantizer is not None and not _agree(quantizer, node):
        message = f"its scale, zero point or axis differs from that of {quantizer.name!r}, the Q before it"
        yield error("pair", node, message, "Give a Q and its DQ the same ones")
    yield from target.quantizer_findings(node, scale)


def _per_channel_findings(node: Node, scale: Array, opset: int) -> Iterator[Finding]:
    values = quantizer_input(node)
    axis = node.attrs.get("axis", 1)
    if not isinstance(values, Constant):
        yield error("activation", node, f"the activation {values.name!r} has a scale per channel", "Use one in all")
        return
    if node.inputs[0].shape is not None and node.inputs[0].dim(axis) != scale.size:
        message = f"got {scale.size} scales, expected the length of axis {axis} of {list(node.inputs[0].shape)}"
        yield error("weight-axis", node, message, "Set axis to that of the output channels")
    if opset < _FIRST_PER_AXIS_OPSET:
        yield error("opset", node, f"opset {opset} has no scale per channel", "Use opset 13 or later")


def _layer_findings(node: Node, target: Target) -> Iterator[Finding]:
    dequantizers = operand_dequantizers(node)
    scales = [dequantizer.constant(1) if dequantizer else None for dequantizer in dequantizers]
    types = {str(scale.dtype) for scale in scales if scale is not None}
    if len(types) > 1:
        message = f"its operands' scales are {' and '.join(sorted(types))}"
        yield error("scale-type", node, message, "Give the activation's and the weight's one type")
    for index, (dequantizer, scale) in enumerate(zip(dequantizers, scales, strict=True)):
        is_per_channel = scale is not None and scale.ndim == 1 and scale.size > 1
        if dequantizer and is_per_channel and isinstance(unquantized(dequantizer), Constant):
            yield from _axis_findings(Layer(node, index), dequantizer, target)


def _axis_findings(layer: Layer, dequantizer: Node, target: Target) -> Iterator[Finding]:
    """What is wrong with the axis of a weight's scales, as the layer sees it after any Transpose on the way."""
    assert layer.weight_index is not None
    between = []
    maker = layer.node.inputs[layer.weight_index].producer
    while maker is not None and maker is not dequantizer:
        between.append(maker)
        maker = maker.inputs[0].producer
    rank = unquantized(dequantizer).rank or 1
    axis = dequantizer.attrs.get("axis", 1) % rank
    for node in reversed(between):
        if node.kind == "Transpose":
            permutation = node.attrs.get("perm", reversed(range(rank)))
            axis = list(permutation).index(axis)
        elif node.kind not in ("Identity", "Cast"):
            return  # the axis cannot be followed through this op
    yield from target.weight_axis_findings(layer, axis, rank)


def _agree(quantizer: Node, dequantizer: Node) -> bool:
    """Whether a Q and its DQ have the same scale, axis and zero point, as far as those are constant."""
    scale = quantizer.constant(1)
    other_scale = dequantizer.constant(1)
    if scale is None or other_scale is None:
        return True
    rank = quantizer.inputs[0].rank
    same_axis = scale.size == 1 or _scale_axis(quantizer, rank) == _scale_axis(dequantizer, rank)
    same_scale = np.array_equal(scale.reshape(-1), other_scale.reshape(-1), equal_nan=True)
    return same_axis and same_scale and np.array_equal(_zero_points(quantizer), _zero_points(dequantizer))


def _scale_axis(node: Node, rank: int | None) -> int:
    """The axis of a quantizer's scales, counted from the front if the rank is known."""
    axis = node.attrs.get("axis", 1)
    return axis % rank if rank else axis


def _zero_points(node: Node) -> Array:
    """A quantizer's distinct zero points."""
    zero_point = node.constant(2)
    return np.zeros(1, np.float32) if zero_point is None else np.unique(zero_point.astype(np.float32))
