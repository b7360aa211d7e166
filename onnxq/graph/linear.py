"""Treating a Conv, ConvTranspose, Gemm or MatMul with a weight as a linear map from channels to channels."""

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import CONVOLUTIONS, Layer, inner_axis
from onnxq.numerics.arrays import Array, along


def is_linear_map(layer: Layer) -> bool:
    """Whether it maps channels to channels by one float32 weight, and has a bias that can be changed."""
    node = layer.node
    if layer.weight_index != 1 or not layer.has_float_weight or layer.weight.dtype != FLOAT32 or not layer.weight.size:
        return False
    if node.input(2) is not None and node.constant(2) is None:
        return False
    return node.op in CONVOLUTIONS or (layer.weight.ndim == 2 and not node.attrs.get("transA", 0))


def channel_axis(layer: Layer) -> int:
    """The axis of the layer's input and output that runs over channels, counted from the end."""
    return 1 - layer.weight.ndim if layer.node.op in CONVOLUTIONS else -1


def as_matrices(layer: Layer, weight: Array) -> Array:
    """A weight as [groups, outputs of a group, inputs of a group, kernel positions]."""
    if layer.node.op not in CONVOLUTIONS:
        matrix = weight if inner_axis(layer.node, 1) == -1 else weight.T
        return matrix[None, :, :, None]
    grouped = weight.reshape(layer.groups, len(weight) // layer.groups, weight.shape[1], -1)
    return grouped if layer.node.op == "Conv" else grouped.swapaxes(1, 2)


def from_matrices(layer: Layer, matrices: Array) -> Array:
    """The inverse of `as_matrices`."""
    if layer.node.op == "Conv" or (layer.node.op not in CONVOLUTIONS and inner_axis(layer.node, 1) == -1):
        return matrices.reshape(layer.weight.shape)
    return matrices.swapaxes(1, 2).reshape(layer.weight.shape)


def channel_counts(layer: Layer) -> tuple[int, int]:
    """The numbers of a layer's input and output channels."""
    if layer.node.op not in CONVOLUTIONS:
        return layer.weight.shape[inner_axis(layer.node, 1)], layer.weight.shape[layer.outer_axis(1)]
    first = layer.weight.shape[0]
    second = layer.weight.shape[1] * layer.groups
    return (second, first) if layer.node.op == "Conv" else (first, second)


def constant_response(layer: Layer, weight: Array, inputs: Array) -> Array:
    """Each output channel's value where every input channel holds one value, far from any padding."""
    matrices = as_matrices(layer, weight)
    summed = matrices[..., 0] if matrices.shape[3] == 1 else matrices.sum(3)
    values = np.einsum("goi,gi->go", summed, inputs.reshape(layer.groups, -1).astype(np.float32))
    return values.reshape(-1) * layer.node.attrs.get("alpha", 1.0)


def scale_weight(model: Model, layer: Layer, inputs: Array | None = None, outputs: Array | None = None) -> None:
    """Multiply the weight by a factor for each input channel, each output channel, or both."""
    matrices = as_matrices(layer, layer.weight)
    if inputs is not None:
        matrices = matrices * inputs.astype(np.float32).reshape(layer.groups, 1, -1, 1)
    if outputs is not None:
        matrices = matrices * outputs.astype(np.float32).reshape(layer.groups, -1, 1, 1)
    model.set_constant(layer.node, 1, from_matrices(layer, matrices))


def scale_outputs(model: Model, layer: Layer, factors: Array) -> None:
    """Multiply each of a layer's output channels by a factor, in its weight and its bias."""
    scale_weight(model, layer, outputs=factors)
    if (bias := layer.node.constant(2)) is not None:
        model.set_constant(layer.node, 2, (bias * factors).astype(np.float32))


def add_bias(model: Model, layer: Layer, shift: Array) -> None:
    """Add to each output channel. A MatMul has no bias of its own, so it uses the Add after it, or gets one."""
    node = layer.node
    if node.op != "MatMul":
        bias = node.constant(2)
        total = shift if bias is None else shift + bias * node.attrs.get("beta", 1.0)
        node.attrs.pop("beta", None)
        model.set_constant(node, 2, total.astype(np.float32), "bias")
    elif (add := bias_add(node)) is not None:
        index = 1 if add.inputs[0] is node.outputs[0] else 0
        model.set_constant(add, index, (add.inputs[index].values + shift).astype(np.float32))
    else:
        output = node.outputs[0]
        node.outputs[0] = model.variable(f"{output.name}_unbiased", output.dtype, output.shape)
        model.add(node.graph, "Add", [node.outputs[0], shift.astype(np.float32)], output)


def bias_add(node: Node) -> Node | None:
    """The Add of a constant that alone reads a node's output."""
    reader = node.outputs[0].only_reader
    if reader is not None and reader.kind == "Add" and isinstance(reader.other_input(node.outputs[0]), Constant):
        return reader
    return None


def per_channel(tensor: Tensor, axis: int, channels: int) -> Array | None:
    """A constant's value for each channel, if it varies along no other axis. `axis` counts from the end."""
    if not isinstance(tensor, Constant):
        return None
    values = tensor.values
    is_along_axis = values.ndim >= -axis and values.shape[axis] == values.size == channels
    if values.size == 1 or is_along_axis:
        return np.broadcast_to(values.reshape(-1), channels).astype(np.float64)
    return None


def channel_operand(values: Array, axis: int) -> Array:
    """One value per channel, shaped to broadcast along an axis counted from the end."""
    return along(values.astype(np.float32), 0, -axis)


def has_factors(node: Node) -> bool:
    """Whether a node is a Gemm with an alpha or a beta that does something."""
    if node.kind != "Gemm":
        return False
    scales_bias = node.input(2) is not None and node.attrs.get("beta", 1) != 1
    return node.attrs.get("alpha", 1) != 1 or scales_bias
