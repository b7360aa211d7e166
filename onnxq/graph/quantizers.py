"""Reading the Q/DQ nodes of a model, whichever tool wrote them."""

from collections import Counter
from typing import Any

import numpy as np
from onnx import helper

from onnxq.graph.encodings import ENCODINGS, Encoding, encoding_of
from onnxq.graph.ir import FLOAT16, Model, Node, Tensor, upstream_of
from onnxq.graph.layers import COMMUTING_OPS, LAYER_OPS, QUANTIZER_OPS, is_constant
from onnxq.graph.rotation import is_rotation
from onnxq.numerics.arrays import Array, along

_TRANSPARENT = (*COMMUTING_OPS, "Cast", "Pad")
"""The ops after which a quantized tensor still counts as quantized."""
_DEFAULT_LEVEL_TYPE = "uint8"  # ONNX's, for a Q with no zero point


def dequantizer_of(tensor: Tensor) -> Node | None:
    """The DequantizeLinear that a tensor's values come from, through ops that only arrange them."""
    node = upstream_of(tensor, _TRANSPARENT).producer
    return node if node is not None and node.op == "DequantizeLinear" else None


def quantizer_of(dequantizer: Node) -> Node | None:
    """The QuantizeLinear that a DequantizeLinear is paired with, if any."""
    node = upstream_of(dequantizer.inputs[0], (*_TRANSPARENT, "Clip")).producer
    return node if node is not None and node.op == "QuantizeLinear" else None


def operand_dequantizers(layer: Node) -> list[Node | None]:
    """The DequantizeLinear of each of a layer's two operands, or None for an operand that is float."""
    return [dequantizer_of(operand) for operand in layer.inputs[:2]]


def unquantized(dequantizer: Node) -> Tensor:
    """The tensor that enters a DQ's pair, or the stored levels where the DQ has no Q."""
    return (quantizer_of(dequantizer) or dequantizer).inputs[0]


def quantizer_input(node: Node) -> Tensor:
    """As `unquantized`, for either a Q or a DQ."""
    return unquantized(node) if node.op == "DequantizeLinear" else node.inputs[0]


def dequantized_weight(dequantizer: Node) -> Array:
    """What a DequantizeLinear of constants gives, in float32."""
    levels = dequantizer.inputs[0].values
    axis = dequantizer.attrs.get("axis", 1)
    block_size = dequantizer.attrs.get("block_size")

    def broadcast(numbers: Array | None) -> Array:
        """Scales or zero points, lined up with the levels."""
        if numbers is None:
            return np.zeros((), np.float32)
        numbers = numbers.astype(np.float32)
        if block_size and numbers.ndim:
            return np.take(numbers, np.arange(levels.shape[axis]) // block_size, axis)
        return along(numbers, axis, levels.ndim) if numbers.size > 1 else numbers.reshape(())

    scale = dequantizer.constant(1)
    zero_point = dequantizer.constant(2)
    return (levels.astype(np.float32) - broadcast(zero_point)) * broadcast(scale)


def levels_type(node: Node) -> np.dtype[Any] | None:
    """The type of the levels that a Q makes or a DQ reads, where the graph says it."""
    zero_point = node.constant(2)
    if zero_point is not None:
        return zero_point.dtype
    if node.op == "DequantizeLinear":
        quantizer = quantizer_of(node)
        return node.inputs[0].dtype if quantizer is None else levels_type(quantizer)
    output_type = node.attrs.get("output_dtype")
    return np.dtype(helper.tensor_dtype_to_np_dtype(output_type)) if output_type else None


def quantizer_encoding(node: Node) -> Encoding:
    """The encoding, and so the format, that a Q or a DQ belongs to."""
    dtype = levels_type(node)
    level_type = _DEFAULT_LEVEL_TYPE if dtype is None else str(dtype)
    return encoding_of(level_type, has_blocks=bool(node.attrs.get("block_size")))


def model_encodings(model: Model) -> list[Encoding]:
    """The encodings of a model's Q/DQ nodes, the commonest first."""
    counts = Counter(quantizer_encoding(node) for node in model.nodes() if node.op in QUANTIZER_OPS)
    return [encoding for encoding, _ in counts.most_common()]


def fused_encoding(node: Node) -> Encoding | None:
    """The encoding of an op that is a whole quantized layer, such as QLinearConv. None for any other op."""
    for encoding in ENCODINGS:
        if node.op not in encoding.fused_ops:
            continue
        if "bits" in node.attrs:  # MatMulNBits takes weights of several widths
            return encoding_of(f"uint{node.attrs['bits']}", has_blocks=True)
        return encoding
    return None


def layer_encoding(node: Node) -> Encoding | None:
    """The encoding that a layer runs in, or None if it runs in float."""
    fused = fused_encoding(node)
    if fused is not None:
        return fused
    dequantizers = operand_dequantizers(node)
    encodings = [quantizer_encoding(dequantizer) for dequantizer in dequantizers if dequantizer]
    for encoding in encodings:
        if encoding.is_weights_only:
            return encoding
    if not all(dequantizers):
        return None
    unsupported = [encoding for encoding in encodings if not encoding.is_supported]
    return unsupported[0] if unsupported else encodings[0]


def count_layers(model: Model) -> tuple[dict[str, int], int]:
    """How many weighted layers run in each format, and how many there are in all.

    FP16 counts as a format only in a model that has no quantized layer.
    """
    layers = [node for node in model.nodes() if _has_weight(node)]
    counts = Counter(encoding.name for encoding in map(layer_encoding, layers) if encoding)
    if not counts:
        for node in layers:
            if any(operand.dtype == FLOAT16 for operand in node.inputs[:2]):
                counts["fp16"] += 1
    return dict(counts.most_common()), len(layers)


def _has_weight(node: Node) -> bool:
    """Whether a node is a layer with a weight, either as a fused op or with a constant operand."""
    if fused_encoding(node) is not None:
        return True
    return node.kind in LAYER_OPS and any(map(is_constant, node.inputs[:2])) and not is_rotation(node)
