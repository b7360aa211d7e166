"""Choosing which of the safe nodes become FP16, as a minimum cut that weighs their gain against Casts."""

from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from onnxq.graph.ir import FLOAT16, Constant, Node, Tensor
from onnxq.graph.layers import LAYER_OPS, QUANTIZER_OPS
from onnxq.passes.half.safety import MOVING_OPS, float_inputs

_HALF, _FULL = 0, 1
# What it costs to have a Cast, and to leave a node of each kind in FP32.
_CAST, _LAYER, _ARITHMETIC, _MOVING = 20, 200, 8, 1
_NEVER = 1 << 24


def fewest_casts(nodes: Sequence[Node], safe: Collection[Node]) -> set[Node]:
    """The safe nodes whose gain in FP16 outweighs the Casts that they need."""
    vertices = {node: index for index, node in enumerate((node for node in nodes if node in safe), 2)}
    edges = [(_HALF, vertex, _gain(node)) for node, vertex in vertices.items()]
    count = len(vertices) + 2
    for tensor, members in _ends(nodes, vertices).items():
        # A Cast after a Q or a DQ would part the pair, or keep it from fusing with its layer.
        producer = tensor.producer
        cost = _NEVER if producer is not None and producer.kind in QUANTIZER_OPS else _CAST
        # One Cast serves all of a tensor's readers, so they meet in one edge that is cut if any two differ.
        edges.append((count, count + 1, cost))
        edges += [edge for member in members for edge in ((member, count, _NEVER), (count + 1, member, _NEVER))]
        count += 2
    starts, ends, costs = np.array(edges, np.int32).reshape(-1, 3).T
    capacity = sparse.csr_matrix((costs, (starts, ends)), shape=(count, count))
    residual = capacity - csgraph.maximum_flow(capacity, _HALF, _FULL).flow
    reached = set(csgraph.breadth_first_order(residual > 0, _HALF, return_predecessors=False).tolist())
    return {node for node, vertex in vertices.items() if vertex in reached}


def _gain(node: Node) -> int:
    holds_table = node.kind == "Gather" and isinstance(node.inputs[0], Constant)
    return _LAYER if node.kind in LAYER_OPS or holds_table else _MOVING if node.kind in MOVING_OPS else _ARITHMETIC


def _ends(nodes: Sequence[Node], vertices: dict[Node, int]) -> dict[Tensor, list[int]]:
    """For each tensor whose type could change, the vertices of what makes and reads it."""
    ends: dict[Tensor, dict[int, None]] = {}
    for node in nodes:
        if node.kind in ("Shape", "Size"):
            continue
        own = float_inputs(node)
        for index, tensor in enumerate(node.inputs):
            is_levels = node.kind == "DequantizeLinear" and index == 0
            if not isinstance(tensor, Constant) and (is_levels or tensor.dtype == np.float32):
                maker = _vertex(tensor.inputs[0], vertices) if tensor.inputs else _FULL
                members = ends.setdefault(tensor, {maker: None})
                members[_vertex(node, vertices) if is_levels or index in own else _FULL] = None
        for tensor in node.outputs:
            if tensor.is_output and tensor.dtype == np.float32:
                ends[tensor] = {vertices.get(node, _FULL): None, _FULL: None}
    return {tensor: list(members) for tensor, members in ends.items() if len(members) > 1}


def _vertex(node: Node, vertices: dict[Node, int]) -> int:
    """A Cast from or to the source's own FP16 is on that side, as it goes when its neighbours are FP16 too."""
    if node.kind == "Cast" and any(tensor.dtype == FLOAT16 for tensor in (*node.inputs, *node.outputs)):
        return _HALF
    return vertices.get(node, _FULL)
