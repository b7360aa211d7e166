"""Writing ONNX's Attention op as two products and a Softmax.

TensorRT builds the op itself only in some types and sizes, and never with a cache. This form always builds, its
products can be quantized, and TensorRT fuses it, as it does not the spec's own expansion.
"""

import math

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Node, Tensor
from onnxq.graph.replacing import Replacement
from onnxq.numerics import half
from onnxq.numerics.arrays import Array

_ATTRIBUTES = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap"}
_IDLE_ATTRIBUTES = {"softmax_precision", "qk_matmul_output_mode"}
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_HEADS, _TOKENS, _CHANNELS = 1, 2, 3
_HIDDEN_SCORE = -1e4  # FP16 holds it, and the Softmax gives it 0
_FIRST_SHORT_MASK_OPSET = 24


def write_attention_op(node: Node, add: Replacement, opset: int) -> None:
    """Replace the node, unless its scores are an output too."""
    shows_scores = any(tensor.outputs or tensor.is_output for tensor in node.outputs[3:])
    is_known = node.attrs.keys() <= _ATTRIBUTES | _IDLE_ATTRIBUTES
    if shows_scores or not is_known or node.inputs[0].dtype != FLOAT32:
        return
    query = _by_head(node, add, 0)
    keys = _after_cache(add, node.input(4), _by_head(node, add, 1))
    values = _after_cache(add, node.input(5), _by_head(node, add, 2))

    columns = add("Transpose", _for_each_query_head(node, add, keys), perm=[0, 1, 3, 2])
    scores = add("Mul", add("MatMul", query, columns), _scale(node, add, query))
    if (cap := node.attrs.get("softcap", 0.0)) > 0:
        scores = add("Mul", add("Tanh", add("Div", scores, cap)), cap)

    mask = node.input(3)
    # A float mask may hold any finite value, which must still win over a hidden key.
    hidden = -math.inf if mask is not None and mask.dtype == FLOAT32 else _HIDDEN_SCORE
    bias = _bias(node, add, query, keys, hidden, opset)
    sees_a_key = None
    if mask is not None or node.input(6) is not None:
        sees_a_key = _sees_a_key(add, bias, hidden)
        bias = add("Where", sees_a_key, bias, 0.0)
    if bias is not None:
        scores = add("Add", scores, bias)

    result = add("MatMul", add("Softmax", scores), _for_each_query_head(node, add, values))
    if sees_a_key is not None:  # the spec gives zeros to a query that sees none
        result = add("Mul", result, add("Cast", sees_a_key, to=TensorProto.FLOAT))
    if _has_joined_heads(node):
        result = add("Reshape", add("Transpose", result, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, -1])
    add.finish(result, keys, values)


def _has_joined_heads(node: Node) -> bool:
    rank = node.inputs[0].rank
    return "q_num_heads" in node.attrs if rank is None else rank == 3


def _head_count(node: Node, index: int) -> int | None:
    if _has_joined_heads(node):
        return node.attrs["kv_num_heads" if index else "q_num_heads"]
    return node.inputs[index].dim(_HEADS)


def _head_size(node: Node, index: int) -> int | None:
    width = node.inputs[index].dim(-1)
    if width is None or not _has_joined_heads(node):
        return width
    return width // node.attrs["kv_num_heads" if index else "q_num_heads"]


def _by_head(node: Node, add: Replacement, index: int) -> Tensor:
    """An operand as [batch, heads, tokens, channels]."""
    if not _has_joined_heads(node):
        return node.inputs[index]
    shape = [0, 0, _head_count(node, index), _head_size(node, index) or -1]
    return add("Transpose", add("Reshape", node.inputs[index], shape), perm=_SWAP_HEADS_AND_TOKENS)


def _after_cache(add: Replacement, cache: Tensor | None, new: Tensor) -> Tensor:
    return new if cache is None else add("Concat", cache, new, axis=_TOKENS)


def _for_each_query_head(node: Node, add: Replacement, shared: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the query heads that share it."""
    wanted, given = _head_count(node, 0), _head_count(node, 1)
    if wanted is not None and wanted == given:
        return shared
    heads = _length(add, node.inputs[0], _HEADS) if wanted is None else np.array([wanted])
    repeats = add("Div", heads, _length(add, shared, _HEADS) if given is None else [given])
    repeated = add("Expand", add("Unsqueeze", shared, [2]), add("Concat", [1, 1], repeats, [1, 1], axis=0))
    shape = add("Concat", _length(add, shared, 0), heads, add("Shape", shared, start=_TOKENS), axis=0)
    return add("Reshape", repeated, shape)


def _scale(node: Node, add: Replacement, query: Tensor) -> float | Tensor:
    if "scale" in node.attrs:
        return node.attrs["scale"]
    if size := _head_size(node, 0):
        return size**-0.5
    return add("Pow", add("Cast", _length(add, query, _CHANNELS), to=TensorProto.FLOAT), -0.5)


def _bias(node: Node, add: Replacement, query: Tensor, keys: Tensor, hidden: float, opset: int) -> Tensor | None:
    """What is added to the scores: the mask, and `hidden` for each key that a query may not see."""
    bias, cache, lengths = node.input(3), node.input(4), node.input(6)
    if bias is not None and bias.dtype != FLOAT32:
        bias = add("Where", bias, 0.0, hidden)
    if bias is not None and opset >= _FIRST_SHORT_MASK_OPSET:
        missing = add("Sub", _length(add, keys, _TOKENS), add("Shape", bias, start=-1))
        bias = add("Pad", bias, add("Concat", [0], missing, axis=0), hidden, [-1])
    earlier: Tensor | Array = np.array(0) if cache is None else _length(add, cache, _TOKENS)
    if lengths is not None:
        lengths = add("Reshape", lengths, [-1, 1, 1, 1])
        bias = add("Where", add("Less", _positions(add, keys), lengths), bias or 0.0, hidden)
        earlier = add("Sub", lengths, _length(add, query, _TOKENS))
    if node.attrs.get("is_causal"):
        last_seen = add("Add", add("Unsqueeze", _positions(add, query), [1]), earlier)
        bias = add("Where", add("LessOrEqual", _positions(add, keys), last_seen), bias or 0.0, hidden)
    return bias


def _sees_a_key(add: Replacement, bias: Tensor | None, hidden: float) -> Tensor:
    """Exporters hide a key with their type's least value, and onnxruntime takes that as it takes -inf."""
    largest = add("ReduceMax", bias, [-1])
    is_hidden = add("LessOrEqual", largest, max(hidden, float(np.finfo(np.float32).min)))
    return add("Not", add("Or", is_hidden, add("Equal", largest, -half.LARGEST)))


def _length(add: Replacement, tensor: Tensor, axis: int) -> Tensor | Array:
    """The length of an axis, in an array of one."""
    length = tensor.dim(axis)
    return add("Shape", tensor, start=axis, end=axis + 1) if length is None else np.array([length])


def _positions(add: Replacement, by_head: Tensor) -> Tensor:
    return add("Range", 0, add("Squeeze", _length(add, by_head, _TOKENS)), 1)
