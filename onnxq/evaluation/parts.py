"""The parts of an output that a Concat makes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxq.graph.ir import Model, Tensor
from onnxq.graph.layers import REARRANGING_OPS
from onnxq.graph.taps import tap_shape
from onnxq.numerics.arrays import Array

_MOST_PARTS = 64  # more than that is a stack of time steps or rows, not of different quantities
_MOST_STEPS = 12
Painter = Callable[[Mapping[str, Any]], Array]
"""From one run's outputs, an array of a tensor's shape that holds the part of each element."""


class OutputParts:
    """The tensors that a Concat joined into an output. Each is judged alone, as large values drown small ones.

    It adds their shapes to the model's outputs, and replays the Concats on arrays of part numbers.
    """

    def __init__(self, model: Model, output: Tensor) -> None:
        self._model = model
        self.names: list[str] = []
        self._paint = self._painter(output, _MOST_STEPS) if _is_joined(output, _MOST_STEPS) else None

    def owners(self, values: Mapping[str, Any]) -> Array | None:
        """For each element of the output, the index of its part."""
        return None if self._paint is None else self._paint(values)

    def _painter(self, tensor: Tensor, steps: int) -> Painter:
        node = tensor.producer
        if node is None or not _is_joined(tensor, steps) or len(self.names) >= _MOST_PARTS:
            shape = tap_shape(self._model, tensor)
            index = len(self.names)
            self.names.append(tensor.name)
            return lambda values: np.full(values[shape], index, np.int16)
        if node.kind == "Concat":
            painters = [self._painter(part, steps - 1) for part in node.inputs]
            return lambda values: np.concatenate([paint(values) for paint in painters], node.attrs["axis"])
        paint = self._painter(node.inputs[0], steps - 1)
        if node.kind == "Transpose":
            return lambda values: paint(values).transpose(node.attrs.get("perm"))
        shape = tap_shape(self._model, tensor)
        return lambda values: paint(values).reshape(values[shape])


def _is_joined(tensor: Tensor, steps: int) -> bool:
    """Whether a Concat makes the tensor, with only rearranging ops after it, within this many nodes."""
    node = tensor.producer
    if node is None or not steps:
        return False
    if node.kind == "Concat" and len(node.inputs) > 1:
        return len(node.inputs) <= _MOST_PARTS
    return node.kind in (*REARRANGING_OPS, "Concat") and _is_joined(node.inputs[0], steps - 1)
