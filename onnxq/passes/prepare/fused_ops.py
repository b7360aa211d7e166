"""Turning the ops that onnxruntime's optimizers fuse back into standard ones. TensorRT reads few of them.

A use that has no simple standard form, such as attention with a cache, stays as it is, and the summary names it.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import Model, Node, Tensor
from onnxq.graph.replacing import Replacement
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.prepare.attention_op import write_attention_op

LEAST_OPSET = 17
"""That of LayerNormalization."""
_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Tanh"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": (),
}
_EPSILON = 1e-12  # the default of the ops that normalize


def fused_nodes(model: Model) -> list[Node]:
    """The nodes that may have a standard form. The forms' constants are float32, so widen an FP16 model first."""
    return [node for node in model.nodes() if node.kind in _WRITERS]


def write_as_standard_ops(model: Model) -> bool:
    """Returns whether there was any such node."""
    nodes = fused_nodes(model)
    for node in nodes:
        if node.op in ("FusedMatMul", "Attention") and any(x.name and x.rank is None for x in node.inputs[:4]):
            infer_shapes(model)  # which can now go on past the nodes before it
        _WRITERS[node.kind](node, Replacement(model, node), model.opset)
    return bool(nodes)


def _conv_or_gemm(node: Node, add: Replacement, _: int) -> None:
    if (activation := node.attrs.get("activation", "")) not in _ACTIVATION_ATTRIBUTES:
        return
    own = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    given = [node.attrs[x] for x in ("activation_alpha", "activation_beta") if x in node.attrs]
    numbers = node.attrs.get("activation_params", given)
    result = layer = add(node.op.removeprefix("Fused"), *map(node.input, range(3)), **own)
    if (skip := node.input(3)) is not None:
        result = add("Add", result, skip)
    if activation:
        attrs = dict(zip(_ACTIVATION_ATTRIBUTES[activation], numbers, strict=False))
        result = add(activation, result, *(numbers if activation == "Clip" else ()), **attrs)
    add.finish(result, heir=layer)


def _product(node: Node, add: Replacement, _: int) -> None:
    flips = [node.attrs.get(name) for name in ("transA", "transB")]
    ranks = [tensor.rank or 0 for tensor in node.inputs]
    if (
        node.attrs.get("transBatchA")
        or node.attrs.get("transBatchB")
        or any(x and r < 2 for x, r in zip(flips, ranks, strict=True))
    ):
        return
    operands = [
        add("Transpose", tensor, perm=[*range(rank - 2), rank - 1, rank - 2]) if flip else tensor
        for tensor, flip, rank in zip(node.inputs, flips, ranks, strict=True)
    ]
    product, alpha = add("MatMul", *operands), node.attrs.get("alpha", 1.0)
    add.finish(product if alpha == 1 else add("Mul", product, alpha), heir=product)


def _gelu(node: Node, add: Replacement, _: int) -> None:
    x = node.inputs[0] if node.input(1) is None else add("Add", *node.inputs)
    if node.op == "QuickGelu":
        alpha = node.attrs.get("alpha", 1.702)
        add.finish(add("Mul", x, add("Sigmoid", x if alpha == 1 else add("Mul", x, alpha))))
        return
    if node.op == "FastGelu":
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        step = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = add("Erf", add("Div", x, math.sqrt(2)))
    add.finish(add("Mul", add("Mul", x, add("Add", step, 1.0)), 0.5))


def _skip_normalization(node: Node, add: Replacement, opset: int) -> None:
    if _any_read(node.outputs[1:3]):
        return
    is_rms, epsilon = "Simplified" in node.op, node.attrs.get("epsilon", _EPSILON)
    bias = node.input(3 if is_rms else 4)
    total = add("Add", node.inputs[0] if bias is None else add("Add", node.inputs[0], bias), node.inputs[1])
    if is_rms:
        result = _root_mean_square(add, total, node.inputs[2], epsilon, opset)
    else:
        result = add("LayerNormalization", total, node.inputs[2], node.input(3), epsilon=epsilon)
    add.finish(result, None, None, total)


def _rms_normalization(node: Node, add: Replacement, opset: int) -> None:
    if node.attrs.get("axis", -1) == -1 and not _any_read(node.outputs[1:]):
        add.finish(_root_mean_square(add, node.inputs[0], node.inputs[1], node.attrs.get("epsilon", 1e-5), opset))


def _root_mean_square(add: Replacement, x: Tensor, gain: Tensor, epsilon: float, opset: int) -> Tensor:
    squares = add("Pow", x, 2.0)
    mean = add("ReduceMean", squares, [-1]) if opset > LEAST_OPSET else add("ReduceMean", squares, axes=[-1])
    return add("Mul", add("Div", x, add("Sqrt", add("Add", mean, epsilon))), gain)


def _embedding(node: Node, add: Replacement, _: int) -> None:
    ids, types, words, places, kinds, gain, offset, mask, positions = map(node.input, range(9))
    total = add("Add", add("Gather", words, ids), add("Gather", places, positions or _positions(add, node.inputs[0])))
    if types is not None:
        total = add("Add", total, add("Gather", kinds, types))
    if mask is None and _any_read(node.outputs[1:2]):
        return
    result = add("LayerNormalization", total, gain, offset, epsilon=node.attrs.get("epsilon", _EPSILON))
    lengths = mask and add("ReduceSum", mask, [1], keepdims=0)
    add.finish(result, lengths, total)


def _attention(node: Node, add: Replacement, _: int) -> None:
    x, weight, bias, mask, attrs = node.inputs[0], node.constant(1), node.constant(2), node.input(3), node.attrs
    is_plain = not any(map(node.input, (4, 6))) and not any(map(attrs.get, ("unidirectional", "do_rotary")))
    if weight is None or not is_plain or (bias is None and node.input(2)) or _any_read(node.outputs[1:]):
        return
    # A mask of one axis may hold starts as well as lengths. One that sums a mask of two axes is sure not to.
    holds_lengths = mask is not None and mask.producer is not None and mask.producer.kind == "ReduceSum"
    if mask is not None and mask.rank != 2 and not holds_lengths:
        return
    heads, sizes = attrs["num_heads"], attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3

    def split(part: int, order: list[int]) -> Tensor:
        span = slice(sum(sizes[:part]), sum(sizes[: part + 1]))
        rows = add("MatMul", x, np.ascontiguousarray(weight[:, span]))
        rows = rows if bias is None else add("Add", rows, bias[span])
        return add("Transpose", add("Reshape", rows, [0, 0, heads, sizes[part] // heads]), perm=order)

    scores = add("MatMul", split(0, [0, 2, 1, 3]), split(1, [0, 2, 3, 1]))
    scores = add("Mul", scores, attrs.get("scale") or (sizes[0] // heads) ** -0.5)
    if node.input(5) is not None:
        scores = add("Add", scores, node.inputs[5])
    if mask is not None:
        mask = add("Cast", mask, to=TensorProto.INT64)
        real = (
            add("Less", _positions(add, x), add("Unsqueeze", mask, [1])) if holds_lengths else add("Greater", mask, 0)
        )
        hidden = attrs.get("mask_filter_value", -1e4)
        scores = add("Add", scores, add("Where", add("Unsqueeze", real, [1, 2]), 0.0, hidden))
    mixed = add("MatMul", add("Softmax", scores), split(2, [0, 2, 1, 3]))
    add.finish(add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, sizes[2]]))


def _positions(add: Replacement, tokens: Tensor) -> Tensor:
    return add("Range", 0, add("Gather", add("Shape", tokens), 1), 1)


def _any_read(outputs: Iterable[Tensor]) -> bool:
    return any(tensor.name and (tensor.outputs or tensor.is_output) for tensor in outputs)


_WRITERS: dict[str, Callable[[Node, Replacement, int], None]] = {
    **{f"com.microsoft.{op}": _conv_or_gemm for op in ("FusedConv", "FusedGemm")},
    **{f"com.microsoft.{op}": _gelu for op in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")},
    **{f"com.microsoft.Skip{op}LayerNormalization": _skip_normalization for op in ("", "Simplified")},
    "com.microsoft.FusedMatMul": _product,
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.Attention": _attention,
    "Attention": write_attention_op,
    "SimplifiedLayerNormalization": _rms_normalization,
}
