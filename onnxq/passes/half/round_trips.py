"""Removing the Casts that take an FP16 tensor to FP32 and straight back.

They arise where the source has FP16 that keeps its type: at its inputs and outputs, and round a custom op.
"""

from onnx import TensorProto

from onnxq.graph.ir import FLOAT16, FLOAT32, Model, Node, Tensor, redirect


def remove_round_trips(model: Model) -> None:
    """Let what reads the end of such a pair of Casts read its start, in place. No value changes."""
    for node in model.nodes():
        start = _half_before(node)
        if start is None:
            continue
        end, producer = node.outputs[0], start.producer
        if not end.is_output:
            redirect(end, start)
        elif producer is not None and producer.graph is node.graph and not start.is_output:
            node.detach()
            redirect(start, end)
            producer.outputs[list(producer.outputs).index(start)] = end
    model.tidy()


def _half_before(node: Node) -> Tensor | None:
    """The FP16 tensor that a Cast to FP16 only restores."""
    if node.kind != "Cast" or node.attrs["to"] != TensorProto.FLOAT16 or node.inputs[0].dtype != FLOAT32:
        return None
    first = node.inputs[0].producer
    is_widening = first is not None and first.kind == "Cast" and first.inputs[0].dtype == FLOAT16
    return first.inputs[0] if first and is_widening else None
