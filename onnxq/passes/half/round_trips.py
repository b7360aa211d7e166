"""Removing the Casts that take an FP16 tensor to FP32 and straight back.

They arise where the source has FP16 that keeps its type: at its inputs and outputs, and around a custom op.
"""

from onnx import TensorProto

from onnxq.graph.ir import FLOAT16, FLOAT32, Model, Node, Tensor, redirect
from onnxq.passes.rewiring import remove_keeping_output


def remove_round_trips(model: Model) -> None:
    """Let what reads the end of such a pair of Casts read its start, in place. No value changes."""
    for node in model.nodes():
        start = _start_of_round_trip(node)
        if start is None:
            continue
        end = node.outputs[0]
        producer = start.producer
        if not end.is_output:
            redirect(end, start)
        elif producer is not None and producer.graph is node.graph and not start.is_output:
            remove_keeping_output(node, start)
    model.tidy()


def _start_of_round_trip(node: Node) -> Tensor | None:
    """The FP16 tensor that a Cast to FP16 only restores, if the node is such a Cast."""
    if node.kind != "Cast" or node.attrs["to"] != TensorProto.FLOAT16 or node.inputs[0].dtype != FLOAT32:
        return None
    widening = node.inputs[0].producer
    if widening is None or widening.kind != "Cast" or widening.inputs[0].dtype != FLOAT16:
        return None
    return widening.inputs[0]
