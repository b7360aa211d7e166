"""Choosing the constants that are written into the body of an If, a Loop or a Scan. All others go in the main graph.

onnxruntime fuses a block-wise DQ into the product after it, and then fails unless the DQ's operands are in the DQ's
own graph. So they are written there, with two exceptions, whose DQ `passes/barriers.py` keeps from fusing instead:

- a DQ with FP16 scales, for which the fused op gives wrong values in a body;
- operands that would take the file past protobuf's size limit.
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
    value_count = 0
    for node in filter(is_blocked_in_body, model.nodes()):
        if node.inputs[1].dtype == FLOAT16:
            continue
        for tensor in node.inputs:
            if not isinstance(tensor, Constant) or any(reader.graph is not node.graph for reader in tensor.outputs):
                continue
            value_count += tensor.values.size
            if value_count <= _MOST_VALUES:
                held[tensor] = node.graph
    return held
