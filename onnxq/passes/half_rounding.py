"""Making onnxruntime's CPU provider round as FP16 does. Left alone, it computes FP16 graphs almost wholly in FP32."""

from onnx import TensorProto

from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, FLOAT32, Model
from onnxq.graph.layers import RESHAPES
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.overflow import has_half
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.runtime.session import Runtime

# The first give values that are rounded already. A GPU fuses a DQ into its layer, and never stores its result.
_EXACT_OPS = (*RESHAPES, "Transpose", "DequantizeLinear")


def with_half_rounding(model: Model, runtime: Runtime) -> Model:
    """The model as an FP32 one that rounds the result of each FP16 op. One with no FP16 stays as it is."""
    if runtime.provider != Runtime().provider or not (model.header.functions or has_half(model)):
        return model
    model = inline_local_functions(model.copy())
    infer_shapes(model)
    makers = [node for node in model.nodes() if node.kind not in _EXACT_OPS and not node.bodies]
    halves = [(node, index) for node in makers for index, x in enumerate(node.outputs) if x.dtype == FLOAT16]
    widen_half_precision(model)
    for node, index in halves:
        if (result := node.outputs[index]).dtype == FLOAT32:
            node.outputs[index] = model.variable(f"{result.name}_exact", FLOAT32, result.shape)
            narrow = model.variable(f"{result.name}_rounded", FLOAT16, result.shape)
            model.add(node.graph, "Cast", [node.outputs[index]], narrow, to=TensorProto.FLOAT16)
            model.add(node.graph, "Cast", [narrow], result, to=TensorProto.FLOAT)
    model.tidy()
    return model
