"""The constants that a file holds in the body of an If, a Loop or a Scan. All others are in its main graph.

onnxruntime fuses a DQ in blocks into the product after it, and fails unless the DQ's own graph holds its operands.
With FP16 scales, the fused op gives wrong values in a body. Such a DQ is kept from fusing instead, as are those past
the size that a file can hold.
"""

from onnxq.graph.ir import FLOAT16, Constant, Graph, Model, Node

_MOST_VALUES = 1 << 31  # 1 GB at 4 bits. They are inside the protobuf, which holds 2 GB in all


def is_blocked_in_body(node: Node) -> bool:
    """Whether a node is a DQ of a weight in blocks, inside control flow."""
    if node.kind != "DequantizeLinear" or node.graph.owner is None:
        return False
    return bool(node.attrs.get("block_size")) and isinstance(node.inputs[0], Constant)


def body_constants(model: Model) -> dict[Constant, Graph]:
    """Each constant that is written into a body, with that body."""
    held: dict[Constant, Graph] = {}
    count = 0
    for node in filter(is_blocked_in_body, model.nodes()):
        if node.inputs[1].dtype == FLOAT16:
            continue
        for tensor in node.inputs:
            if not isinstance(tensor, Constant) or any(reader.graph is not node.graph for reader in tensor.outputs):
                continue
            count += tensor.values.size
            if count <= _MOST_VALUES:
                held[tensor] = node.graph
    return held
