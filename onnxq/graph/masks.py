"""Finding masks: the tensors that hide a position with a number too large for FP16."""

from collections.abc import Sequence

from onnxq.graph.ir import FLOAT32, Constant, Node, Tensor
from onnxq.graph.layers import MOVING_OPS
from onnxq.numerics import half
from onnxq.numerics.arrays import largest_magnitude

_SPREADING_MASKS = (*MOVING_OPS, "Add", "Sub", "Mul", "Cast")


def mask_tensors(nodes: Sequence[Node]) -> set[Tensor]:
    """The tensors that a huge constant reaches. Samples with no padding never show a mask's value, but this does."""
    masks: set[Tensor] = set()
    for node in nodes:
        if node.kind in _SPREADING_MASKS and any(tensor in masks or is_huge(tensor) for tensor in node.inputs):
            masks.update(node.outputs)
    return masks


def is_huge(tensor: Tensor) -> bool:
    """Whether it is a constant that FP16 cannot hold."""
    is_float_constant = isinstance(tensor, Constant) and tensor.dtype == FLOAT32
    return is_float_constant and float(largest_magnitude(tensor.values)) > half.LARGEST
