"""Making a model return its inner tensors, also those inside If, Loop and Scan."""

from collections.abc import Container

import numpy as np
import onnx
from onnx import helper

from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor

_NOTHING = np.zeros(0, np.float32)
_FLAT = np.array([-1], np.int64)


def can_tap(graph: Graph) -> bool:
    """Whether values can be carried out of a body. Scan stacks its outputs, so their size may not vary."""
    size_varies = False
    while graph.owner is not None:
        if graph.owner.kind not in ("If", "Loop", "Scan") or (size_varies and graph.owner.op == "Scan"):
            return False
        if graph.owner.op != "Scan":
            size_varies = True
        graph = graph.owner.graph
    return True


def tap(model: Model, tensor: Tensor, graph: Graph) -> str:
    """Add an output that holds `tensor` whenever `graph` runs, and return its name.

    From the main graph it comes as it is. From a body it comes flat, with the values of every iteration, and empty
    where the body did not run.
    """
    while graph.owner is not None:
        flat = model.add(graph, "Reshape", [tensor, _FLAT], model.variable("tap", FLOAT32))
        lift = {"If": _out_of_branch, "Loop": _out_of_loop, "Scan": _out_of_scan}[graph.owner.op]
        tensor = lift(model, flat, graph, graph.owner)
        graph = graph.owner.graph
    if not tensor.is_output:
        tensor.is_output = True
        graph.outputs.append(tensor)
    return tensor.name


def tap_shape(model: Model, tensor: Tensor) -> str:
    """Add an output that holds the shape of a tensor of the main graph."""
    return tap(model, model.add(model.graph, "Shape", [tensor], "tap"), model.graph)


def run_early(model: Model, original_nodes: Container[Node]) -> None:
    """Put each added node right after what it reads. Open the model `in_order` for that to take effect.

    onnxruntime would run a node that only measures a tensor last of all, and so keep every measured tensor alive.
    """
    for graph in model.graphs():
        graph.nodes.sort(key=lambda node: node in original_nodes)
    model.tidy()


def _out_of_branch(model: Model, flat: Tensor, branch: Graph, node: Node) -> Tensor:
    for body in node.bodies:
        nothing = model.variable("tap", FLOAT32)
        if body is branch:
            body.outputs.append(flat)
        else:
            body.outputs.append(model.add(body, "Identity", [_NOTHING], nothing))
    node.outputs.append(model.variable("tap", FLOAT32))
    return node.outputs[-1]


def _out_of_loop(model: Model, flat: Tensor, body: Graph, node: Node) -> Tensor:
    """Collect the values in a loop-carried sequence, as a scan output would need the same size in every iteration."""

    def sequence() -> Tensor:
        tensor = model.variable("taps")
        tensor.declared = helper.make_tensor_sequence_value_info(tensor.name, onnx.TensorProto.FLOAT, None)
        return tensor

    carried = len(body.inputs) - 2  # the first two are the iteration's number and the condition
    body.inputs.append(sequence())
    body.outputs.insert(1 + carried, model.add(body, "SequenceInsert", [body.inputs[-1], flat], sequence()))
    node.set_input(2 + carried, model.add(node.graph, "SequenceConstruct", [_NOTHING], sequence()))
    node.outputs.insert(carried, sequence())
    return model.add(node.graph, "ConcatFromSequence", [node.outputs[carried]], model.variable("tap", FLOAT32), axis=0)


def _out_of_scan(model: Model, flat: Tensor, body: Graph, node: Node) -> Tensor:
    body.outputs.append(flat)
    node.outputs.append(model.variable("tap", FLOAT32))
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attrs:
            node.attrs[name] = [*node.attrs[name], 0]
    return node.outputs[-1]
