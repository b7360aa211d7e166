"""Writing ONNX's Attention op as two products and a Softmax.

TensorRT builds the op itself only in some types and sizes, and never with a cache. This form always builds, its
products can be quantized, and TensorRT fuses it. It does not fuse the spec's own expansion.
"""

import math

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Node, Tensor
from onnxq.graph.replacing import Replacement
from onnxq.numerics import half
from onnxq.numerics.arrays import Array
from onnxq.passes.prepare.fused_ops.common import any_used

_ATTRIBUTES = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap"}
_IDLE_ATTRIBUTES = {"softmax_precision", "qk_matmul_output_mode"}
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_SWAP_TOKENS_AND_CHANNELS = [0, 1, 3, 2]
# The node's inputs, by index.
_QUERIES, _KEYS, _VALUES, _MASK, _CACHED_KEYS, _CACHED_VALUES, _KEY_LENGTHS = range(7)
# The axes of an operand that is split by head.
_BATCH, _HEADS, _TOKENS, _CHANNELS = range(4)
_HIDDEN_SCORE = -1e4  # FP16 holds it, and the Softmax gives it 0
_FIRST_SHORT_MASK_OPSET = 24


def write_attention_op(node: Node, add: Replacement, opset: int) -> None:
    """Replace the node, unless it is not FP32, has an unknown attribute, or its scores are used too."""
    has_known_attributes = node.attrs.keys() <= _ATTRIBUTES | _IDLE_ATTRIBUTES
    if node.inputs[_QUERIES].dtype != FLOAT32 or not has_known_attributes or any_used(node.outputs[3:]):
        return
    queries = _by_head(node, add, _QUERIES)
    keys = _after_cache(add, node.input(_CACHED_KEYS), _by_head(node, add, _KEYS))
    values = _after_cache(add, node.input(_CACHED_VALUES), _by_head(node, add, _VALUES))
    scores = _scores(node, add, queries, keys)

    mask = node.input(_MASK)
    # A float mask may hold any finite value, which must still win over a hidden key.
    hidden = -math.inf if mask is not None and mask.dtype == FLOAT32 else _HIDDEN_SCORE
    bias = _bias(node, add, queries, keys, hidden, opset)
    sees_a_key = None
    if mask is not None or node.input(_KEY_LENGTHS) is not None:
        sees_a_key = _sees_a_key(add, bias, hidden)
        bias = add("Where", sees_a_key, bias, 0.0)  # a row of -inf would make the Softmax NaN
    if bias is not None:
        scores = add("Add", scores, bias)

    weights = add("Softmax", scores)
    result = add("MatMul", weights, _for_each_query_head(node, add, values))
    if sees_a_key is not None:  # the spec gives zeros to a query that sees none
        result = add("Mul", result, add("Cast", sees_a_key, to=TensorProto.FLOAT))
    if _has_joined_heads(node):
        by_token = add("Transpose", result, perm=_SWAP_HEADS_AND_TOKENS)
        result = add("Reshape", by_token, [0, 0, -1])
    add.finish(result, keys, values)


def _has_joined_heads(node: Node) -> bool:
    """Whether the operands are [batch, tokens, heads * channels]. Otherwise they are split by head already."""
    rank = node.inputs[_QUERIES].rank
    return "q_num_heads" in node.attrs if rank is None else rank == 3


def _declared_heads(node: Node, operand: int) -> int:
    return node.attrs["q_num_heads" if operand == _QUERIES else "kv_num_heads"]


def _head_count(node: Node, operand: int) -> int | None:
    if _has_joined_heads(node):
        return _declared_heads(node, operand)
    return node.inputs[operand].dim(_HEADS)


def _head_size(node: Node, operand: int) -> int | None:
    width = node.inputs[operand].dim(-1)
    if width is None or not _has_joined_heads(node):
        return width
    return width // _declared_heads(node, operand)


def _by_head(node: Node, add: Replacement, operand: int) -> Tensor:
    """An operand as [batch, heads, tokens, channels]."""
    if not _has_joined_heads(node):
        return node.inputs[operand]
    shape = [0, 0, _head_count(node, operand), _head_size(node, operand) or -1]
    by_token = add("Reshape", node.inputs[operand], shape)
    return add("Transpose", by_token, perm=_SWAP_HEADS_AND_TOKENS)


def _after_cache(add: Replacement, cache: Tensor | None, new: Tensor) -> Tensor:
    return new if cache is None else add("Concat", cache, new, axis=_TOKENS)


def _for_each_query_head(node: Node, add: Replacement, shared: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the query heads that share it."""
    query_count = _head_count(node, _QUERIES)
    shared_count = _head_count(node, _KEYS)
    if query_count is not None and query_count == shared_count:
        return shared
    query_heads = _length(add, node.inputs[_QUERIES], _HEADS) if query_count is None else np.array([query_count])
    shared_heads = _length(add, shared, _HEADS) if shared_count is None else np.array([shared_count])
    repeats = add("Div", query_heads, shared_heads)

    with_new_axis = add("Unsqueeze", shared, [2])
    repeated = add("Expand", with_new_axis, add("Concat", [1, 1], repeats, [1, 1], axis=0))
    batch = _length(add, shared, _BATCH)
    tokens_and_channels = add("Shape", shared, start=_TOKENS)
    shape = add("Concat", batch, query_heads, tokens_and_channels, axis=0)
    return add("Reshape", repeated, shape)


def _scores(node: Node, add: Replacement, queries: Tensor, keys: Tensor) -> Tensor:
    """The scaled products of the queries and the keys, under the soft cap if there is one."""
    columns = add("Transpose", _for_each_query_head(node, add, keys), perm=_SWAP_TOKENS_AND_CHANNELS)
    products = add("MatMul", queries, columns)
    scores = add("Mul", products, _scale(node, add, queries))
    cap = node.attrs.get("softcap", 0.0)
    if cap > 0:
        squashed = add("Tanh", add("Div", scores, cap))
        scores = add("Mul", squashed, cap)
    return scores


def _scale(node: Node, add: Replacement, queries: Tensor) -> float | Tensor:
    if "scale" in node.attrs:
        return node.attrs["scale"]
    if size := _head_size(node, _QUERIES):
        return size**-0.5
    channels = add("Cast", _length(add, queries, _CHANNELS), to=TensorProto.FLOAT)
    return add("Pow", channels, -0.5)


def _bias(node: Node, add: Replacement, queries: Tensor, keys: Tensor, hidden: float, opset: int) -> Tensor | None:
    """What is added to the scores: the mask, and `hidden` for each key that a query may not see."""

    def hiding_all_but(is_visible: Tensor, bias: Tensor | None) -> Tensor:
        return add("Where", is_visible, 0.0 if bias is None else bias, hidden)

    bias = node.input(_MASK)
    if bias is not None and bias.dtype != FLOAT32:  # a boolean mask
        bias = add("Where", bias, 0.0, hidden)
    if bias is not None and opset >= _FIRST_SHORT_MASK_OPSET:  # the keys past the mask's end are hidden
        missing = add("Sub", _length(add, keys, _TOKENS), add("Shape", bias, start=-1))
        pads = add("Concat", [0], missing, axis=0)
        bias = add("Pad", bias, pads, hidden, [-1])

    cache = node.input(_CACHED_KEYS)
    earlier_tokens: Tensor | Array = np.array(0) if cache is None else _length(add, cache, _TOKENS)
    if node.input(_KEY_LENGTHS) is not None:
        lengths = add("Reshape", node.inputs[_KEY_LENGTHS], [-1, 1, 1, 1])
        is_real = add("Less", _positions(add, keys), lengths)
        bias = hiding_all_but(is_real, bias)
        earlier_tokens = add("Sub", lengths, _length(add, queries, _TOKENS))
    if node.attrs.get("is_causal"):
        query_positions = add("Unsqueeze", _positions(add, queries), [1])
        last_visible = add("Add", query_positions, earlier_tokens)
        is_not_later = add("LessOrEqual", _positions(add, keys), last_visible)
        bias = hiding_all_but(is_not_later, bias)
    return bias


def _sees_a_key(add: Replacement, bias: Tensor | None, hidden: float) -> Tensor:
    """For each query, whether any key is visible to it.

    Exporters hide a key with the least value of FP32 or FP16, and onnxruntime takes that as it takes -inf.
    """
    largest = add("ReduceMax", bias, [-1])
    least_float32 = float(np.finfo(np.float32).min)
    all_hidden = add("LessOrEqual", largest, max(hidden, least_float32))
    all_hidden_in_half = add("Equal", largest, -half.LARGEST)
    return add("Not", add("Or", all_hidden, all_hidden_in_half))


def _length(add: Replacement, tensor: Tensor, axis: int) -> Tensor | Array:
    """The length of an axis, as a vector of one."""
    length = tensor.dim(axis)
    return add("Shape", tensor, start=axis, end=axis + 1) if length is None else np.array([length])


def _positions(add: Replacement, by_head: Tensor) -> Tensor:
    tokens = add("Squeeze", _length(add, by_head, _TOKENS))
    return add("Range", 0, tokens, 1)
