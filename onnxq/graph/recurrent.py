"""Keeping a widening Cast away from a recurrent op.

TensorRT-RTX 1.7 does not build a forward LSTM, GRU or RNN of a fixed length whose sequence comes straight from a Cast
to FP32. It sees through reshapes and ops that change nothing, but not through Max(x, x).
"""

from onnx import TensorProto

from onnxq.graph.ir import Model, Node, upstream_of
from onnxq.graph.layers import RECURRENT_OPS, RESHAPES

_SEEN_THROUGH = (*RESHAPES, "Transpose", "Dropout")
_HALVES = ("float16", "bfloat16")


def reads_widened_sequence(node: Node) -> bool:
    """Whether a node is a forward recurrent op whose sequence, of any length, comes from a Cast to FP32."""
    if not _is_forward(node):
        return False
    maker = upstream_of(node.inputs[0], _SEEN_THROUGH).producer
    return maker is not None and _widens(maker)


def shield_recurrent_ops(model: Model) -> None:
    """Put Max(x, x) before each forward recurrent op, in place, if the model has a widening Cast. No value changes."""
    nodes = model.nodes()
    exposed = [node for node in nodes if _is_forward(node) and not _is_shielded(node)]
    if not exposed or not any(map(_widens, nodes)):
        return
    for node in exposed:
        sequence = node.inputs[0]
        shielded = model.variable(f"{sequence.name}_shielded", sequence.dtype, sequence.shape)
        node.set_input(0, model.add(node.graph, "Max", [sequence, sequence], shielded))
    model.tidy()


def _is_forward(node: Node) -> bool:
    return node.kind in RECURRENT_OPS and node.attrs.get("direction", "forward") == "forward"


def _is_shielded(node: Node) -> bool:
    maker = node.inputs[0].producer
    return maker is not None and maker.kind == "Max" and len(maker.inputs) > 1


def _widens(node: Node) -> bool:
    return node.kind == "Cast" and node.attrs["to"] == TensorProto.FLOAT and str(node.inputs[0].dtype) in _HALVES
