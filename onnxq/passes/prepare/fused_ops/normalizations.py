"""Writing out the fused ops that end in a normalization. onnxruntime calls RMS normalization "simplified".

A node stays as it is if its mean or its inverse deviation is used too.
"""

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.replacing import Replacement
from onnxq.passes.prepare.fused_ops.common import any_used, token_positions

_DEFAULT_EPSILON = 1e-12
_DEFAULT_RMS_EPSILON = 1e-5
_AXES_AS_INPUT_OPSET = 18


def write_skip_norm(node: Node, add: Replacement, opset: int) -> None:
    """The sum of the input, a bias and the residual, then a layer or RMS normalization of that."""
    if any_used(node.outputs[1:3]):
        return
    is_rms = "Simplified" in node.op
    epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
    data, residual, gain = node.inputs[:3]
    bias = node.input(3 if is_rms else 4)

    if bias is not None:
        data = add("Add", data, bias)
    total = add("Add", data, residual)
    if is_rms:
        result = _rms_norm(add, total, gain, epsilon, opset)
    else:
        offset = node.input(3)
        result = add("LayerNormalization", total, gain, offset, epsilon=epsilon)
    add.finish(result, None, None, total)


def write_rms_norm(node: Node, add: Replacement, opset: int) -> None:
    """An RMS normalization over the last axis."""
    if node.attrs.get("axis", -1) != -1 or any_used(node.outputs[1:]):
        return
    data, gain = node.inputs[:2]
    epsilon = node.attrs.get("epsilon", _DEFAULT_RMS_EPSILON)
    add.finish(_rms_norm(add, data, gain, epsilon, opset))


def _rms_norm(add: Replacement, data: Tensor, gain: Tensor, epsilon: float, opset: int) -> Tensor:
    squares = add("Pow", data, 2.0)
    mean = add("ReduceMean", squares, [-1]) if opset >= _AXES_AS_INPUT_OPSET else add("ReduceMean", squares, axes=[-1])
    root = add("Sqrt", add("Add", mean, epsilon))
    return add("Mul", add("Div", data, root), gain)


def write_embedding(node: Node, add: Replacement, opset: int) -> None:
    """BERT's first step: the sum of the word, position and segment embeddings, then a layer normalization."""
    word_ids = node.inputs[0]
    segment_ids = node.input(1)
    word_table, position_table, segment_table = (node.input(index) for index in (2, 3, 4))
    gain = node.input(5)
    offset = node.input(6)
    mask = node.input(7)
    position_ids = node.input(8)

    words = add("Gather", word_table, word_ids)
    if position_ids is None:
        position_ids = token_positions(add, word_ids)
    total = add("Add", words, add("Gather", position_table, position_ids))
    if segment_ids is not None:
        total = add("Add", total, add("Gather", segment_table, segment_ids))

    if mask is None and any_used(node.outputs[1:2]):  # the second output is the mask's lengths
        return
    epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
    result = add("LayerNormalization", total, gain, offset, epsilon=epsilon)
    lengths = None if mask is None else add("ReduceSum", mask, [1], keepdims=0)
    add.finish(result, lengths, total)
