"""Turning TensorRT's own FP8 quantizers, which PyTorch exports have, into standard Q/DQ nodes."""

import numpy as np

from onnxq.graph.ir import Model
from onnxq.numerics.float8_format import E4M3
from onnxq.passes.prepare.constants import fold_constants
from onnxq.passes.prepare.opset import convert_opset

_STANDARD = {"TRT_FP8QuantizeLinear": "QuantizeLinear", "TRT_FP8DequantizeLinear": "DequantizeLinear"}


def with_standard_fp8(source: Model) -> Model:
    """The model itself, or a copy with standard Q/DQ nodes that compute the same."""
    if not any(node.op in _STANDARD for node in source.nodes()):
        return source
    model = source.copy()
    if model.opset < E4M3.opset:
        model = convert_opset(model, E4M3.opset, "FP8")
    fold_constants(model)
    for node in model.nodes():
        scale = node.constant(1)
        if node.op in _STANDARD and scale is not None:
            node.op = _STANDARD[node.op]
            node.domain = ""
            node.outputs[0].dtype = None  # to be inferred again, from the zero point
            model.set_constant(node, 2, E4M3.cast(np.zeros(scale.shape)), "zero_point")
    return model
