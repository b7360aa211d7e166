"""Writing out onnxruntime's Attention, which also holds the projections of the queries, keys and values.

Only an encoder's is written out: one that is not causal, and has no cache and no rotary embedding.
"""

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.replacing import Replacement
from onnxq.passes.prepare.fused_ops.common import any_used, token_positions

# The node's inputs, by index.
_DATA, _WEIGHT, _BIAS, _MASK, _CACHE, _SCORE_BIAS, _CACHE_LENGTH = range(7)
# The parts of its weight, in order.
_QUERIES, _KEYS, _VALUES = range(3)
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_TOKENS_LAST = [0, 2, 3, 1]


def write_attention(node: Node, add: Replacement, opset: int) -> None:
    """Replace the node with its three projections, two products and a Softmax."""
    if not _has_standard_form(node):
        return
    widths = _widths(node)
    head_size = widths[_QUERIES] // node.attrs["num_heads"]

    queries = add("Transpose", _project(node, add, _QUERIES), perm=_SWAP_HEADS_AND_TOKENS)
    keys = add("Transpose", _project(node, add, _KEYS), perm=_TOKENS_LAST)
    scores = add("MatMul", queries, keys)
    scores = add("Mul", scores, node.attrs.get("scale") or head_size**-0.5)
    if node.input(_SCORE_BIAS) is not None:
        scores = add("Add", scores, node.inputs[_SCORE_BIAS])
    if node.input(_MASK) is not None:
        scores = add("Add", scores, _mask_as_bias(node, add))

    weights = add("Softmax", scores)
    values = add("Transpose", _project(node, add, _VALUES), perm=_SWAP_HEADS_AND_TOKENS)
    by_head = add("MatMul", weights, values)
    by_token = add("Transpose", by_head, perm=_SWAP_HEADS_AND_TOKENS)
    add.finish(add("Reshape", by_token, [0, 0, widths[_VALUES]]))


def _has_standard_form(node: Node) -> bool:
    if node.input(_CACHE) or node.input(_CACHE_LENGTH) or any_used(node.outputs[1:]):
        return False
    if node.attrs.get("unidirectional") or node.attrs.get("do_rotary"):
        return False
    has_computed_bias = node.input(_BIAS) is not None and node.constant(_BIAS) is None
    if node.constant(_WEIGHT) is None or has_computed_bias:
        return False
    mask = node.input(_MASK)
    return mask is None or mask.rank == 2 or _holds_lengths(mask)


def _holds_lengths(mask: Tensor) -> bool:
    """A mask of one axis may hold starts as well as lengths. One that is the sum of another holds only lengths."""
    return mask.producer is not None and mask.producer.kind == "ReduceSum"


def _widths(node: Node) -> list[int]:
    """How many of the weight's columns make the queries, the keys and the values."""
    columns = node.inputs[_WEIGHT].values.shape[1]
    return node.attrs.get("qkv_hidden_sizes") or [columns // 3] * 3


def _project(node: Node, add: Replacement, part: int) -> Tensor:
    """The queries, keys or values, as [batch, tokens, heads, channels]."""
    widths = _widths(node)
    start = sum(widths[:part])
    columns = slice(start, start + widths[part])
    weight = np.ascontiguousarray(node.inputs[_WEIGHT].values[:, columns])
    projected = add("MatMul", node.inputs[_DATA], weight)
    bias = node.constant(_BIAS)
    if bias is not None:
        projected = add("Add", projected, bias[columns])
    heads = node.attrs["num_heads"]
    return add("Reshape", projected, [0, 0, heads, widths[part] // heads])


def _mask_as_bias(node: Node, add: Replacement) -> Tensor:
    """What to add to the scores: 0 for a real token, and a large negative number for padding."""
    mask = add("Cast", node.inputs[_MASK], to=TensorProto.INT64)
    if _holds_lengths(node.inputs[_MASK]):
        positions = token_positions(add, node.inputs[_DATA])
        is_real = add("Less", positions, add("Unsqueeze", mask, [1]))
    else:
        is_real = add("Greater", mask, 0)
    padding_score = node.attrs.get("mask_filter_value", -1e4)
    return add("Where", add("Unsqueeze", is_real, [1, 2]), 0.0, padding_score)
