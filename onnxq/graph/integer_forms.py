"""Recognizing ops that get an integer kernel in onnxruntime once they are written in another form."""

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Node
from onnxq.numerics.arrays import Array

_LEVELS = 255


def constant_operand(node: Node) -> int | None:
    """Which operand of an Add, a Mul or a Div is a constant that uint8 holds exactly, beside an activation."""
    if node.kind not in ("Add", "Mul", "Div") or all(isinstance(operand, Constant) for operand in node.inputs):
        return None
    indices = (1,) if node.kind == "Div" else (0, 1)
    for index in indices:
        values = node.constant(index)
        if values is None or values.dtype != FLOAT32:
            continue
        if 1e-12 < np.abs(values).max(initial=0) < 1e12:
            is_exact = values.size == 1 or (node.kind == "Mul" and _are_on_levels(values))
            return index if is_exact else None
    return None


def _are_on_levels(values: Array) -> bool:
    return values.min() > 0 and np.allclose(on_levels(values), values, rtol=1e-5, atol=0)


def uint8_step(values: Array) -> float:
    """The step that puts the largest of these magnitudes on uint8's last level."""
    return float(np.abs(values).max()) / _LEVELS


def on_levels(values: Array) -> Array:
    """Positive values, each moved to the nearest positive level of uint8."""
    step = uint8_step(values)
    levels = np.maximum(np.rint(values / step), 1)
    return (levels * step).astype(np.float32)


def is_spatial_mean(node: Node) -> bool:
    """Whether a node is a GlobalAveragePool that is written as a ReduceMean."""
    if node.kind != "ReduceMean" or not node.attrs.get("keepdims", 1):
        return False
    rank = node.inputs[0].rank
    if rank is None or rank < 3:
        return False
    axes = node.attrs.get("axes", node.constant(1))
    return axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank))
