"""Which nodes may compute in FP16.

A node is safe if its op is in `ops.py`, it is in no pattern of `delicate.py`, and FP16 holds all its tensors. These
rules leave room for what samples cannot show: fresh inputs may be larger, have a smaller variance, be padded, or be
longer. What rounding costs on the samples themselves is measured, in `search.half_precision`.
"""

from collections.abc import Mapping

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import LAYER_OPS, QUANTIZER_OPS
from onnxq.numerics import half
from onnxq.numerics.arrays import largest_magnitude
from onnxq.passes.half.delicate import delicate_nodes
from onnxq.passes.half.magnitudes import LEAST_MAGNITUDE, fits_half, tensor_magnitudes
from onnxq.passes.half.ops import HALF_OPS, NORMALIZATIONS

_BIAS = 2


def safe_nodes(model: Model, measured: Mapping[str, float]) -> set[Node]:
    """The nodes that FP16 computes well, given the largest magnitude measured in each tensor."""
    nodes = model.nodes()
    magnitudes = tensor_magnitudes(model, measured)
    delicate = delicate_nodes(nodes)
    candidates = [node for node in nodes if node.kind in HALF_OPS and node not in delicate]
    return {node for node in candidates if _tensors_fit(node, magnitudes)}


def float_inputs(node: Node) -> list[int]:
    """The indices of the inputs that have the node's own float type. A Resize's region and scales are always FP32."""
    count = 1 if node.kind == "Resize" else len(node.inputs)
    return [index for index in range(count) if node.inputs[index].dtype == FLOAT32]


def float_outputs(node: Node) -> list[Tensor]:
    """A node's float32 outputs."""
    return [tensor for tensor in node.outputs if tensor.dtype == FLOAT32]


def _tensors_fit(node: Node, magnitudes: Mapping[Tensor, float]) -> bool:
    """Whether all that a node reads and writes as FP32 can be FP16."""
    if any(tensor.name and tensor.dtype is None for tensor in (*node.inputs, *node.outputs)):
        return False
    if node.kind in QUANTIZER_OPS:
        if not half.is_exact_half(node.inputs[1].values):  # the scale takes the node's type
            return False
        return node.kind == "DequantizeLinear" or fits_half(node.inputs[0], magnitudes)
    if node.kind in NORMALIZATIONS and len(node.outputs) > 1:  # their statistics are always FP32
        return False
    inputs = [node.inputs[index] for index in float_inputs(node)]
    if node.kind in LAYER_OPS and len(inputs) > _BIAS and _is_tiny(inputs[_BIAS]):
        del inputs[_BIAS]  # it vanishes beside the sum that it is added to, in either type
    if not inputs:
        return False
    return all(fits_half(tensor, magnitudes) for tensor in (*inputs, *float_outputs(node)))


def _is_tiny(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and float(largest_magnitude(tensor.values)) < LEAST_MAGNITUDE
