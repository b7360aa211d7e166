"""Counting each layer's multiply-adds by running the model, as shapes are often known only then."""

from dataclasses import dataclass, replace
from functools import partial, partialmethod

import numpy as np
import onnx

from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor
from onnxq.graph.layers import COMPUTE_OPS, LAYER_OPS, as_layer
from onnxq.graph.taps import can_tap
from onnxq.passes.probe import Probe


def watch_multiply_adds(probe: Probe) -> dict[Node, int]:
    """Have the probe return a count for each compute node, with the node as its key.

    Returns a factor for each node. The node's multiply-adds are its count times its factor.
    """
    factors = {}
    for node in probe.nodes.values():
        if node.kind not in COMPUTE_OPS or not can_tap(node.graph):
            continue
        is_main_graph_layer = node.kind in LAYER_OPS and node.graph.owner is None
        depth = as_layer(node).depth if is_main_graph_layer else None
        if depth is None:
            _watch_whole_formula(probe, node)
        else:
            _watch_size(probe, node)
        factors[node] = depth or 1
    return factors


def _watch_size(probe: Probe, layer: Node) -> None:
    """The usual case: the multiply-adds for each value are known, so one Size node is enough."""
    counted = layer.inputs[0] if layer.op == "ConvTranspose" else layer.outputs[0]
    probe.watch(layer, probe.model.add(layer.graph, "Size", [counted], "size"))


def _watch_whole_formula(probe: Probe, node: Node) -> None:
    size = partial(_size, probe.model, node.graph)
    count = COMPUTE_OPS[node.op].multiply_adds(node, size)
    probe.watch(node, count.tensor, node.graph)


def unknown_ops(model: Model) -> list[Node]:
    """The nodes whose op ONNX does not define, so that their multiply-adds cannot be counted."""
    return [node for node in model.nodes() if not onnx.defs.has(node.op, node.domain)]


@dataclass(frozen=True)
class _Count:
    """A number that the graph computes. Arithmetic on it adds nodes."""

    model: Model
    graph: Graph
    tensor: Tensor

    def _apply(self, op: str, other: "_Count") -> "_Count":
        result = self.model.variable("count", FLOAT32)
        return replace(self, tensor=self.model.add(self.graph, op, [self.tensor, other.tensor], result))

    __add__ = partialmethod(_apply, "Add")
    __mul__ = partialmethod(_apply, "Mul")
    __truediv__ = partialmethod(_apply, "Div")


def _size(model: Model, graph: Graph, tensor: Tensor, axis: int | None = None) -> _Count:
    """The number of a tensor's values, or the length of one of its axes."""
    if axis is None:
        size = model.add(graph, "Size", [tensor], "size")
    else:
        shape = model.add(graph, "Shape", [tensor], "size")
        size = model.add(graph, "Gather", [shape, np.array(axis, np.int64)], "length")
    count = model.add(graph, "Cast", [size], model.variable("count", FLOAT32), to=onnx.TensorProto.FLOAT)
    return _Count(model, graph, count)
