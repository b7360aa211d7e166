"""Making onnxruntime's CPU provider round as FP16 does. Left alone, it computes FP16 graphs almost wholly in FP32."""

import numpy as np
from onnx import TensorProto

from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Graph, Model, Node, Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.runtime.ort_backends import Runtime

EXACT_OPS = (*RESHAPES, "Transpose", "DequantizeLinear")
"""Ops whose result is not rounded. Most only rearrange values. A GPU fuses a DQ, and never stores its result."""


def with_half_rounding(model: Model, runtime: Runtime) -> Model:
    """An FP32 copy that rounds the result of each FP16 op. With no FP16, or off the CPU, it is the model itself."""
    is_on_cpu = runtime.provider == Runtime().provider
    if not is_on_cpu or not (model.header.functions or has_half(model)):
        return model
    model = inline_local_functions(model.copy())
    infer_shapes(model)
    half_outputs = _rounded_outputs(model)
    widen_half_precision(model)
    for node, index in half_outputs:
        if node.outputs[index].dtype == FLOAT32:  # those of custom ops stay FP16
            round_output(model, node, index)
    model.tidy()
    return model


def _rounded_outputs(model: Model) -> list[tuple[Node, int]]:
    """Each result that a GPU would round to FP16, as a node and the index of its output."""
    found = []
    for node in model.nodes():
        if node.kind not in EXACT_OPS and not node.bodies:
            found += [(node, index) for index, tensor in enumerate(node.outputs) if tensor.dtype == FLOAT16]
    return found


def round_output(model: Model, node: Node, index: int) -> None:
    """Have a node's FP32 result rounded to FP16 for all its readers."""
    result = node.outputs[index]
    node.outputs[index] = model.variable(f"{result.name}_exact", FLOAT32, result.shape)
    _add_rounding(model, node.graph, node.outputs[index], result)


def round_input(model: Model, node: Node, index: int) -> None:
    """Have a node read an FP32 operand rounded to FP16."""
    operand = node.inputs[index]
    if isinstance(operand, Constant):
        model.set_constant(node, index, operand.values.astype(np.float16).astype(np.float32))
    else:
        result = model.variable(f"{operand.name}_read", FLOAT32, operand.shape)
        _add_rounding(model, node.graph, operand, result)
        node.set_input(index, result)


def _add_rounding(model: Model, graph: Graph, exact: Tensor, result: Tensor) -> None:
    narrow = model.variable(f"{result.name}_rounded", FLOAT16, result.shape)
    model.add(graph, "Cast", [exact], narrow, to=TensorProto.FLOAT16)
    model.add(graph, "Cast", [narrow], result, to=TensorProto.FLOAT)
