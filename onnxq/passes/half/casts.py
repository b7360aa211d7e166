"""Making the chosen nodes FP16, with a Cast wherever FP16 and FP32 meet.

For each float32 tensor:

- An FP16 node makes it: it becomes FP16, and its FP32 readers share one Cast back.
- An FP16 node makes it, and it is an output: it stays FP32, and is cast from the node's new FP16 result.
- It is a constant: its FP16 readers get an FP16 copy.
- Otherwise its FP16 readers share one Cast.
"""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Graph, Model, Node, Tensor
from onnxq.passes.half.safety import float_inputs, float_outputs
from onnxq.passes.rewiring import replace_output

_Read = tuple[Node, int]
"""A node, and the index of one of its inputs."""


def retype_to_half(model: Model, half_nodes: Collection[Node]) -> None:
    """Have these nodes read and write FP16, in place."""
    graph_of_input = {tensor: graph for graph in model.graphs() for tensor in graph.inputs}
    wanting_half = {(node, index) for node in half_nodes for index in float_inputs(node)}
    for tensor, reads in _float_reads(model.nodes()).items():
        half_reads = [read for read in reads if read in wanting_half]
        full_reads = [read for read in reads if read not in wanting_half]
        producer = tensor.producer
        if producer is not None and producer in half_nodes:
            if tensor.is_output:
                _connect(half_reads, _add_cast_to_output(model, producer, tensor))
            else:
                tensor.dtype = FLOAT16
                if full_reads:
                    _connect(full_reads, _add_cast_to_full(model, producer.graph, tensor))
        elif half_reads and isinstance(tensor, Constant):
            name = model.names.fresh(f"{tensor.name}_fp16") if full_reads else tensor.name
            _connect(half_reads, Constant(name, tensor.values.astype(np.float16)))
        elif half_reads:
            graph = graph_of_input.get(tensor, model.graph) if producer is None else producer.graph
            _connect(half_reads, _add_cast_to_half(model, graph, tensor))


def _float_reads(nodes: Sequence[Node]) -> dict[Tensor, list[_Read]]:
    """Each float32 tensor, with the inputs that read its values."""
    reads: dict[Tensor, list[_Read]] = {}
    for node in nodes:
        for tensor in float_outputs(node):
            reads[tensor] = []
        if node.kind in ("Shape", "Size"):
            continue
        for index, tensor in enumerate(node.inputs):
            if tensor.dtype == FLOAT32:
                reads.setdefault(tensor, []).append((node, index))
    return reads


def _connect(reads: Sequence[_Read], tensor: Tensor) -> None:
    for node, index in reads:
        node.set_input(index, tensor)


def _add_cast_to_output(model: Model, producer: Node, output: Tensor) -> Tensor:
    """Give the producer a new FP16 result, which is cast to the output. Returns that result."""
    result = model.variable(f"{output.name}_fp16", FLOAT16, output.shape)
    replace_output(producer, output, result)
    model.add(producer.graph, "Cast", [result], output, to=TensorProto.FLOAT)
    return result


def _add_cast_to_full(model: Model, graph: Graph, tensor: Tensor) -> Tensor:
    result = model.variable(f"{tensor.name}_fp32", FLOAT32, tensor.shape)
    return model.add(graph, "Cast", [tensor], result, to=TensorProto.FLOAT)


def _add_cast_to_half(model: Model, graph: Graph, tensor: Tensor) -> Tensor:
    result = model.variable(f"{tensor.name}_fp16", FLOAT16, tensor.shape)
    return model.add(graph, "Cast", [tensor], result, to=TensorProto.FLOAT16)
