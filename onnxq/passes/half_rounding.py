"""Making onnxruntime's CPU provider round as FP16 does. Left alone, it computes FP16 graphs almost wholly in FP32."""

import numpy as np
from onnx import TensorProto

from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Graph, Model, Node, Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.runtime.session import Runtime

# The first give values that are rounded already. A GPU fuses a DQ into its layer, and never stores its result.
EXACT_OPS = (*RESHAPES, "Transpose", "DequantizeLinear")


def with_half_rounding(model: Model, runtime: Runtime) -> Model:
    """The model as an FP32 one that rounds the result of each FP16 op. One with no FP16 stays as it is."""
    if runtime.provider != Runtime().provider or not (model.header.functions or has_half(model)):
        return model
    model = inline_local_functions(model.copy())
    infer_shapes(model)
    makers = [node for node in model.nodes() if node.kind not in EXACT_OPS and not node.bodies]
    halves = [(node, index) for node in makers for index, x in enumerate(node.outputs) if x.dtype == FLOAT16]
    widen_half_precision(model)
    for node, index in halves:
        if node.outputs[index].dtype == FLOAT32:
            round_output(model, node, index)
    model.tidy()
    return model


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
