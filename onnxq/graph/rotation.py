"""A block Hadamard rotation as graph nodes: Reshape, MatMul, Reshape. The layers after it undo it in their weights."""

from collections.abc import Sequence

import numpy as np

from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices, channel_counts, from_matrices, is_linear_map
from onnxq.numerics.arrays import Array
from onnxq.numerics.hadamard import BLOCKS, hadamard, rotated

KERNELS_PER_ROTATION = 2
"""What TensorRT-RTX's plan adds: the product, and a kernel that quantizes its result."""


def add_rotation(model: Model, layers: Sequence[Layer], block: int) -> None:
    """Rotate the tensor that these layers read."""
    rows = layers[0].data
    graph = layers[0].node.graph
    channels, _ = channel_counts(layers[0])
    joined: Tensor | Array
    if rows.rank is None:
        split = np.array([-1, block])
        joined = model.add(graph, "Shape", [rows], f"{rows.name}_shape")
        joined.dtype = np.dtype(np.int64)
    else:
        leading = [0] * (rows.rank - 1)  # 0 keeps an axis's length
        split = np.array([*leading, channels // block, block])
        joined = np.array([*leading, channels])
    blocks = model.add(graph, "Reshape", [rows, split], model.variable(f"{rows.name}_blocks", FLOAT32))
    mixed = model.add(graph, "MatMul", [blocks, hadamard(block)], model.variable(f"{rows.name}_rotation", FLOAT32))
    result = model.add(graph, "Reshape", [mixed, joined], model.variable(f"{rows.name}_rotated", FLOAT32, rows.shape))
    result.origin = rows.origin or rows.name
    for layer in layers:
        layer.node.set_input(0, result)
        _rotate_weight(model, layer, block)


def is_rotation(node: Node) -> bool:
    """Whether a node is a rotation's MatMul. That is no layer: it must stay in float."""
    matrix = node.constant(1) if node.kind == "MatMul" else None
    if matrix is None or matrix.shape not in [(block, block) for block in BLOCKS]:
        return False
    return np.array_equal(matrix, hadamard(len(matrix)))


def remove_rotations(model: Model, layers: Sequence[Layer]) -> None:
    """Fold each rotation back into the weights of these float layers."""
    for layer in filter(is_linear_map, layers):
        join = layer.data.producer
        # Only the name tells these Reshapes from a user's own, which may do more than split and join.
        if join is None or join.kind != "Reshape" or "_rotated" not in layer.data.name:
            continue
        product = join.inputs[0].producer
        if product is None or not is_rotation(product):
            continue
        split = product.inputs[0].producer
        if split is not None and split.kind == "Reshape":
            _rotate_weight(model, layer, block=len(product.inputs[1].values))
            layer.node.set_input(0, split.inputs[0])
    model.tidy()


def _rotate_weight(model: Model, layer: Layer, block: int) -> None:
    matrices = rotated(as_matrices(layer, layer.weight)[..., 0], block)[..., None]
    model.set_constant(layer.node, 1, np.ascontiguousarray(from_matrices(layer, matrices)))
