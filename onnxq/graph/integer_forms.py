"""The ops that onnxruntime has no integer kernel for as they are written, but has for another way to write them."""

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Node
from onnxq.numerics.arrays import Array

_LEVELS = 255


def constant_operand(node: Node) -> int | None:
    """Which operand of an Add, a Mul or a Div is a constant that uint8 holds exactly, beside an activation."""
    if node.kind not in ("Add", "Mul", "Div") or all(isinstance(x, Constant) for x in node.inputs):
        return None
    for index in (1,) if node.kind == "Div" else (0, 1):
        values = node.constant(index)
        if values is not None and values.dtype == FLOAT32 and 1e-12 < np.abs(values).max(initial=0) < 1e12:
            is_exact = node.kind == "Mul" and values.min() > 0 and np.allclose(on_levels(values), values, 1e-5, 0)
            return index if values.size == 1 or is_exact else None
    return None


def uint8_step(values: Array) -> float:
    """The step that puts the largest of these magnitudes on uint8's last level."""
    return float(np.abs(values).max()) / _LEVELS


def on_levels(values: Array) -> Array:
    """Positive values, each moved to the nearest positive level of uint8."""
    return (np.maximum(np.rint(values / uint8_step(values)), 1) * uint8_step(values)).astype(np.float32)


def is_spatial_mean(node: Node) -> bool:
    """Whether a node is a GlobalAveragePool that is written as a ReduceMean."""
    if node.kind != "ReduceMean" or not node.attrs.get("keepdims", 1) or (rank := node.inputs[0].rank or 0) < 3:
        return False
    axes = node.attrs.get("axes", node.constant(1))
    return axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank))
