"""Choosing which of the safe nodes become FP16, as a minimum cut that weighs their gain against Casts.

The flow network has a vertex for FP16, one for FP32, and one for each safe node. Every other node counts as the FP32
vertex. A cut puts each node on one side, and its cost is that of the edges that it crosses:

- An edge from FP16 to each safe node costs what that node would gain in FP16.
- An edge for each tensor costs one Cast. It is crossed if the tensor's producer and readers are not all on one side.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from onnxq.graph.ir import FLOAT16, Constant, Node, Tensor
from onnxq.graph.layers import LAYER_OPS, MOVING_OPS, QUANTIZER_OPS
from onnxq.passes.half.safety import float_inputs

_HALF = 0
_FULL = 1
_FIRST_NODE_VERTEX = 2

_CAST_COST = 20
_LAYER_GAIN = 200
_ARITHMETIC_GAIN = 8
_MOVING_GAIN = 1
_NEVER_CUT = 1 << 24


class _Edge(NamedTuple):
    start: int
    end: int
    cost: int


def fewest_casts(nodes: Sequence[Node], safe: Collection[Node]) -> set[Node]:
    """The safe nodes whose gain in FP16 outweighs the Casts that they need."""
    safe_in_order = [node for node in nodes if node in safe]
    vertices = {node: vertex for vertex, node in enumerate(safe_in_order, _FIRST_NODE_VERTEX)}
    edges = [_Edge(_HALF, vertex, _gain(node)) for node, vertex in vertices.items()]

    vertex_count = _FIRST_NODE_VERTEX + len(vertices)
    for tensor, users in _users(nodes, vertices).items():
        # One Cast serves all of a tensor's readers, so they share one edge, between two vertices of its own.
        way_in = vertex_count
        way_out = vertex_count + 1
        vertex_count += 2
        edges.append(_Edge(way_in, way_out, _cast_cost(tensor)))
        for user in users:
            edges.append(_Edge(user, way_in, _NEVER_CUT))
            edges.append(_Edge(way_out, user, _NEVER_CUT))

    half_side = _half_side_of_minimum_cut(edges, vertex_count)
    return {node for node, vertex in vertices.items() if vertex in half_side}


def _half_side_of_minimum_cut(edges: Sequence[_Edge], vertex_count: int) -> set[int]:
    """The vertices that FP16 still reaches when the flow from it to FP32 is at its maximum."""
    starts, ends, costs = np.array(edges, np.int32).reshape(-1, 3).T
    capacity = sparse.csr_matrix((costs, (starts, ends)), shape=(vertex_count, vertex_count))
    residual = capacity - csgraph.maximum_flow(capacity, _HALF, _FULL).flow
    reached = csgraph.breadth_first_order(residual > 0, _HALF, return_predecessors=False)
    return set(reached.tolist())


def _gain(node: Node) -> int:
    holds_table = node.kind == "Gather" and isinstance(node.inputs[0], Constant)
    if node.kind in LAYER_OPS or holds_table:
        return _LAYER_GAIN
    if node.kind in MOVING_OPS:
        return _MOVING_GAIN
    return _ARITHMETIC_GAIN


def _cast_cost(tensor: Tensor) -> int:
    """A Cast after a Q or a DQ is ruled out. It would split the pair, or keep it from fusing with its layer."""
    producer = tensor.producer
    return _NEVER_CUT if producer is not None and producer.kind in QUANTIZER_OPS else _CAST_COST


def _users(nodes: Sequence[Node], vertices: Mapping[Node, int]) -> dict[Tensor, list[int]]:
    """For each tensor that may need a Cast, the vertices of its producer and its readers."""
    users: dict[Tensor, list[int]] = {}
    for node in nodes:
        if node.kind in ("Shape", "Size"):
            continue
        in_own_type = float_inputs(node)
        for index, tensor in enumerate(node.inputs):
            is_levels = node.kind == "DequantizeLinear" and index == 0  # these tie a DQ's type to its Q's
            if isinstance(tensor, Constant) or not (is_levels or tensor.dtype == np.float32):
                continue
            if tensor not in users:
                users[tensor] = [_FULL if tensor.producer is None else _vertex(tensor.producer, vertices)]
            follows_node = is_levels or index in in_own_type
            users[tensor].append(_vertex(node, vertices) if follows_node else _FULL)
        for tensor in node.outputs:
            if tensor.is_output and tensor.dtype == np.float32:  # an output stays FP32
                users[tensor] = [vertices.get(node, _FULL), _FULL]
    distinct = {tensor: list(dict.fromkeys(found)) for tensor, found in users.items()}
    return {tensor: found for tensor, found in distinct.items() if len(found) > 1}


def _vertex(node: Node, vertices: Mapping[Node, int]) -> int:
    """A node's vertex. A Cast from or to the source's own FP16 counts as FP16: it goes if its neighbours are too."""
    if node.kind == "Cast" and any(tensor.dtype == FLOAT16 for tensor in (*node.inputs, *node.outputs)):
        return _HALF
    return vertices.get(node, _FULL)
