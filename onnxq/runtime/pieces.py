"""Cutting a very long graph into pieces that run one after another.

onnxruntime takes time in the square of a graph's nodes to optimize and plan it, and in nodes times outputs to run it.
"""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from onnxq.graph.from_proto import copy_without
from onnxq.graph.shapes import inferred_graph

MOST_WHOLE_NODES, PIECE_NODES = 4000, 1000
_FEEDABLE = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BOOL, TensorProto.INT32}
_FEEDABLE |= {TensorProto.INT64, TensorProto.INT8, TensorProto.UINT8}


def pieces_of(proto: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """Each returns what later ones read, and those of the model's outputs that it makes. The nodes must be sorted."""
    graph = proto.graph
    if len(graph.node) <= MOST_WHOLE_NODES or graph.sparse_initializer:
        yield proto
        return
    nodes, stored = list(graph.node), {tensor.name: tensor for tensor in graph.initializer}
    reads = [list(_reads(node)) for node in nodes]
    last_read = {name: position for position, names in enumerate(reads) for name in names}
    results, known = {info.name for info in graph.output}, _feedable(proto) | {x.name: x for x in graph.input}
    start, untyped_until = 0, 0
    for end, node in enumerate(nodes, 1):
        untyped_until = max([untyped_until, *(last_read.get(x, 0) for x in node.output if x and x not in known)])
        if end == len(nodes) or (end - start >= PIECE_NODES and untyped_until < end):
            made = dict.fromkeys(name for one in nodes[start:end] for name in one.output if name)
            needed = dict.fromkeys(name for names in reads[start:end] for name in names if name not in made)
            piece = copy_without(proto, "graph")
            piece.graph.name = graph.name
            piece.graph.node.extend(nodes[start:end])
            piece.graph.initializer.extend(stored[name] for name in needed if name in stored)
            piece.graph.input.extend(known[name] for name in needed if name in known)
            piece.graph.value_info.extend(info for info in graph.value_info if info.name in made)
            returned = (name for name in made if name in results or last_read.get(name, 0) >= end)
            piece.graph.output.extend(known.get(name) or onnx.ValueInfoProto(name=name) for name in returned)
            yield piece
            start = end


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _feedable(proto: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """The main graph's tensors that are known to have a type which numpy can carry from one piece to the next."""
    graph = inferred_graph(proto)
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    return {name: helper.make_tensor_value_info(name, kind, None) for name, kind in types.items() if kind in _FEEDABLE}
