"""The table of ops that hold a model's compute, and the geometry of the layers among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor, upstream_of
from onnxq.numerics.arrays import Array

Size = Callable[..., Any]
"""`size(tensor)` counts its values, and `size(tensor, axis)` is an axis's length. Results take +, * and /."""


@dataclass(frozen=True)
class ComputeOp:
    """An op whose multiply-adds are counted. With `weight_operands`, it is a layer, which can be quantized."""

    multiply_adds: Callable[[Node, Size], Any]
    weight_operands: tuple[int, ...] = ()
    """The inputs that may hold the weight. The first one that is constant does."""
    output_axis: Callable[[Node, int, int], int | None] = lambda node, operand, rank: None
    """The weight's axis that runs over output channels, given which operand it is and its rank."""


def inner_axis(node: Node, operand: int) -> int:
    """The axis of a product's operand that is summed over, counted from the end."""
    transposed = node.attrs.get(("transA", "transB")[operand], 0)
    if operand == 0:
        return -2 if transposed else -1
    return -1 if transposed else -2


def _outer_axis(node: Node, operand: int) -> int:
    """The other of an operand's last two axes, which the product keeps."""
    return -2 if inner_axis(node, operand) == -1 else -1


def _product_output_axis(node: Node, operand: int, rank: int) -> int | None:
    return rank + _outer_axis(node, operand) if rank > 1 else None


def _conv_output_axis(node: Node, operand: int, rank: int) -> int:
    return 0


def _conv_transpose_output_axis(node: Node, operand: int, rank: int) -> int | None:
    """With groups, axis 1 runs over the outputs of only one group."""
    return 1 if node.attrs.get("group", 1) == 1 else None


def _product(node: Node, size: Size) -> Any:
    return size(node.outputs[0]) * size(node.inputs[0], inner_axis(node, 0))


def _convolution(node: Node, size: Size) -> Any:
    positions = node.inputs[0] if node.op == "ConvTranspose" else node.outputs[0]
    weight = node.inputs[1]
    return size(positions) * (size(weight) / size(weight, 0))


def _recurrent(node: Node, size: Size) -> Any:
    sequence, input_weight, recurrent_weight = node.inputs[:3]
    steps = size(sequence) / size(sequence, -1)
    return steps * (size(input_weight) + size(recurrent_weight))


def _attention(node: Node, size: Size) -> Any:
    queries, keys = node.inputs[:2]
    return (size(queries) + size(node.outputs[0])) * size(keys, -2)


def _einsum(node: Node, size: Size) -> Any:
    operands, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    leading, _, trailing = operands.split(",")[0].partition("...")
    labelled_axes = [*enumerate(leading), *enumerate(trailing, -len(trailing))]
    if arrow:
        summed = [axis for axis, label in labelled_axes if label not in result]
    else:  # with no result given, every repeated label is summed over
        summed = [axis for axis, label in labelled_axes if operands.count(label) > 1]
    return math.prod((size(node.inputs[0], axis) for axis in summed), start=size(node.outputs[0]))


RECURRENT_OPS = ("LSTM", "GRU", "RNN")
COMPUTE_OPS = {
    "Conv": ComputeOp(_convolution, (1,), _conv_output_axis),
    "ConvTranspose": ComputeOp(_convolution, (1,), _conv_transpose_output_axis),
    "Gemm": ComputeOp(_product, (1, 0), _product_output_axis),
    "MatMul": ComputeOp(_product, (1, 0), _product_output_axis),
    "DeformConv": ComputeOp(_convolution),
    "Einsum": ComputeOp(_einsum),
    "Attention": ComputeOp(_attention),
    **dict.fromkeys(RECURRENT_OPS, ComputeOp(_recurrent)),
}
LAYER_OPS = tuple(name for name, op in COMPUTE_OPS.items() if op.weight_operands)
CONVOLUTIONS = ("Conv", "ConvTranspose")
INTEGER_LAYERS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "QGemm")
INTEGER_OPS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
"""ONNX's ops of quantized models that are not in the Q/DQ form."""
QUANTIZER_OPS = ("QuantizeLinear", "DequantizeLinear")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
REARRANGING_OPS = (*RESHAPES, "Transpose", "Cast")
"""These give each value of their input once, in another shape, order or type."""
COMMUTING_OPS = (*RESHAPES, "Transpose", "MaxPool")
"""Quantizing before or after these gives the same values."""
_COPYING = ("Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad", "Where", "DepthToSpace", "SpaceToDepth")
MOVING_OPS = (*COMMUTING_OPS, *_COPYING)
"""These select or arrange values, and compute none."""
RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
AVERAGE_POOLS = ("AveragePool", "GlobalAveragePool")
_MOST_CONSTANT_TENSORS = 256  # bounds the walk back from an activation in a long graph


@dataclass(frozen=True)
class Layer:
    """A node that can be quantized, and which of its operands is the weight."""

    node: Node
    weight_index: int | None
    """Which operand is the weight. None for a product of two activations."""

    @property
    def data_indices(self) -> tuple[int, ...]:
        return (0, 1) if self.weight_index is None else (1 - self.weight_index,)

    @property
    def data(self) -> Tensor:
        return self.node.inputs[self.data_indices[0]]

    @property
    def weight_tensor(self) -> Constant:
        assert self.weight_index is not None
        tensor = _behind_quantizers(self.node.inputs[self.weight_index])
        assert isinstance(tensor, Constant)
        return tensor

    @property
    def weight(self) -> Array:
        """The weight's values as stored, which are integers in some models that are already quantized."""
        return self.weight_tensor.values

    @property
    def has_float_weight(self) -> bool:
        return self.weight_index is not None and isinstance(self.node.inputs[self.weight_index], Constant)

    @property
    def groups(self) -> int:
        return self.node.attrs.get("group", 1)

    def outer_axis(self, operand: int) -> int:
        """The axis of a product's operand that is not summed over: -1 or -2."""
        return _outer_axis(self.node, operand)

    def output_axis(self, rank: int) -> int | None:
        """The axis of a weight of this rank that runs over output channels, or None where no one axis does."""
        assert self.weight_index is not None
        return COMPUTE_OPS[self.node.op].output_axis(self.node, self.weight_index, rank)

    @property
    def depth(self) -> int | None:
        """The multiply-adds for each output value (each input value, in a ConvTranspose), where the graph fixes it."""
        first, second = self.node.inputs[:2]
        if self.node.op in CONVOLUTIONS:
            return None if self.weight_index is None else math.prod(self.weight.shape[1:])
        second_axis = 0 if second.rank == 1 else inner_axis(self.node, 1)
        return first.dim(inner_axis(self.node, 0)) or second.dim(second_axis)


def as_layer(node: Node) -> Layer:
    """The layer that a node of `LAYER_OPS` is."""
    operands = COMPUTE_OPS[node.op].weight_operands
    weights = (index for index in operands if isinstance(_behind_quantizers(node.inputs[index]), Constant))
    return Layer(node, next(weights, None))


def _behind_quantizers(tensor: Tensor) -> Tensor:
    return upstream_of(tensor, (*QUANTIZER_OPS, "Clip"))


def layers_of(model: Model) -> list[Layer]:
    """A model's layers in order, those in bodies included."""
    return [as_layer(node) for node in model.nodes() if node.kind in LAYER_OPS]


def is_constant(tensor: Tensor) -> bool:
    """Whether a tensor depends on no input: it is a constant, or a few nodes compute it from constants."""
    pending = [tensor]
    for _ in range(_MOST_CONSTANT_TENSORS):
        tensor = pending.pop()
        node = tensor.producer
        if node is None:
            if tensor.name and not isinstance(tensor, Constant):  # one with no name is an input that is left out
                return False
        elif node.bodies:
            return False
        else:
            pending += reversed(node.inputs)
        if not pending:
            return True
    return False


def is_activation(tensor: Tensor) -> bool:
    """Whether a tensor is computed at run time, and may be float32."""
    return not isinstance(tensor, Constant) and tensor.sparse is None and tensor.dtype in (FLOAT32, None)
