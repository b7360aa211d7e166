"""What the rules for raising and lowering single ops share. Tables are keyed by an op and the opset that changed it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxq.graph.ir import Model, Node, Tensor
from onnxq.numerics.arrays import Array

Rule = Callable[[Model, Node], None]
"""Edits one node in place, so that it means the same across one change of its op."""

REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
"""Those whose axes became an input in opset 18. ReduceSum's did in 13."""
GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
"""GridSample's modes, by their names before opset 20."""

ATTRIBUTES_TO_INPUTS: dict[tuple[str, int], dict[str, Any]] = {
    ("Upsample", 9): {"scales": np.float32},
    ("Slice", 10): {"starts": np.int64, "ends": np.int64, "axes": np.int64},
    ("TopK", 10): {"k": np.int64},
    ("Clip", 11): {"min": None, "max": None},
    ("Pad", 11): {"pads": np.int64, "value": None},
    ("Dropout", 12): {"ratio": np.float32},
    ("Split", 13): {"split": np.int64},
    **{(op, 13): {"axes": np.int64} for op in ("Squeeze", "Unsqueeze", "ReduceSum")},
    **{(op, 18): {"axes": np.int64} for op in REDUCTIONS},
    ("DFT", 20): {"axis": np.int64},
}
"""Attributes that became inputs of the same name, each with its type. None is the type of the data."""


class CannotConvert(Exception):
    """A node has no form in the wanted opset. The message continues a sentence that starts with its name."""


def integers(*values: int) -> Array:
    """An int64 vector."""
    return np.array(values, np.int64)


def node_adder(model: Model, node: Node) -> Callable[..., Tensor]:
    """A function that adds a node beside this one, and returns its output."""

    def add(op: str, *inputs: Any, **attrs: Any) -> Tensor:
        return model.add(node.graph, op, inputs, f"{node.name}_{op.lower()}", **attrs)

    return add


def take_output(model: Model, node: Node, suffix: str = "inner") -> Tensor:
    """Give a node a new output. Returns the old one, which further nodes must then make."""
    result = node.outputs[0]
    node.outputs[0] = model.variable(f"{result.name}_{suffix}")
    return result
