"""Writing one node as several others."""

from typing import Any

import numpy as np

from onnxq.graph.ir import Model, Node, Tensor
from onnxq.numerics.arrays import Array


class Replacement:
    """Adds the nodes that replace one node. An exclusion of the old node's name or op also matches them."""

    def __init__(self, model: Model, node: Node) -> None:
        self._model = model
        self._node = node

    def __call__(self, op: str, *operands: Any, **attrs: Any) -> Tensor:
        """Add a node, and return its output. A Python float becomes float32, and None is left out."""
        inputs = [_as_operand(operand) for operand in operands if operand is not None]
        result = self._model.add(self._node.graph, op, inputs, f"{self._node.name}_{op.lower()}", **attrs)
        added = result.inputs[0]
        added.aliases = self._node.aliases
        added.source_op = self._node.op
        return result

    def finish(self, *results: Tensor | None, heir: Tensor | None = None) -> None:
        """Take the old node out, and make `results` its outputs. The node that makes `heir` takes its name."""
        outputs = list(self._node.outputs)
        self._node.detach()
        if heir is not None:
            heir.inputs[0].name = self._node.name
        for result, output in zip(results, outputs, strict=False):
            if result is not None and output.name:
                self._model.add(self._node.graph, "Identity", [result], output)
                self._drop_identity(result, output)

    def _drop_identity(self, result: Tensor, output: Tensor) -> None:
        """Drop the Identity between the two, where a new node makes `result` and nothing else reads it."""
        identity = output.inputs[0]
        maker = result.producer
        if maker is not None and maker.source_op and result.only_reader is identity and len(result.outputs) == 1:
            identity.detach()
            maker.outputs[0] = output


def _as_operand(value: Any) -> Tensor | Array:
    if isinstance(value, Tensor):
        return value
    return np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)
