"""Telling an output's features from its tokens. Shapes cannot, where there are as many of one as of the other."""

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import is_constant

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Cast", "Identity", "Dropout")
_ACTIVATIONS = ("Relu", "Gelu", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Clip")
_NORMALIZATIONS = ("LayerNormalization", "BatchNormalization", "LpNormalization")
_SHAPE_KEEPING = (*_ARITHMETIC, *_ACTIVATIONS, *_NORMALIZATIONS)
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax")


def ends_in_features(tensor: Tensor) -> bool:
    """Whether a tensor's last axis surely holds features: it comes from a weight, or the tokens were pooled away."""
    node = tensor.producer
    while node is not None and node.kind in _SHAPE_KEEPING:
        computed = next((operand for operand in node.inputs if not is_constant(operand)), None)
        node = None if computed is None else computed.producer
    if node is None:
        return False
    if node.kind in ("Gemm", "MatMul"):
        weight = node.inputs[1]
        return is_constant(weight) and weight.rank != 1  # a vector leaves one value for each token
    return _pools_tokens(node)


def _pools_tokens(node: Node) -> bool:
    """Whether it reduces axis 1, or takes one entry of it."""
    if node.kind == "Gather":
        index = node.constant(1)
        return node.attrs.get("axis") == 1 and index is not None and index.ndim == 0
    if node.kind not in _REDUCTIONS:
        return False
    axes = node.attrs.get("axes", node.constant(1))
    return axes is not None and list(axes) == [1] and not node.attrs.get("keepdims", 1)
