"""Taking alpha and beta out of a Gemm. TensorRT's parser makes each an FP32 constant, whatever the Gemm's type.

Beta goes into the bias, and alpha into a float weight. A quantized weight keeps the scales that its table has, which
are for the source's values, so there alpha becomes a Mul.
"""

from collections.abc import Mapping

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Model, Node
from onnxq.graph.linear import has_factors
from onnxq.storage.metadata import record_corrections, recorded_corrections


def remove_gemm_factors(model: Model, magnitudes: Mapping[str, float]) -> dict[str, float]:
    """Rewrite each such Gemm in place. Returns the largest magnitudes, with those of the tensors that this adds."""
    magnitudes, corrections = dict(magnitudes), recorded_corrections(model)
    gemms = [x for x in model.nodes() if has_factors(x) and x.outputs[0].dtype == FLOAT32 and x.attrs.get("alpha", 1)]
    for node in gemms:
        alpha, beta, result = node.attrs.pop("alpha", 1.0), node.attrs.pop("beta", 1.0), node.outputs[0]
        weight = next((index for index in (1, 0) if isinstance(node.inputs[index], Constant)), None)
        if weight is not None:
            _multiply_input(model, node, weight, alpha, magnitudes)
        elif alpha != 1:
            node.outputs[0], beta = model.variable(f"{result.name}_before_alpha", FLOAT32, result.shape), beta / alpha
            model.add(node.graph, "Mul", [node.outputs[0], np.array(alpha, np.float32)], result)
            magnitudes[node.outputs[0].name] = magnitudes.get(result.name, np.inf) / abs(alpha)
            record_corrections(model, {node.name: corrections[node.name] / alpha} if node.name in corrections else {})
        _multiply_input(model, node, 2, beta, magnitudes)
    if gemms:
        model.tidy()
    return magnitudes


def _multiply_input(model: Model, node: Node, index: int, factor: float, magnitudes: dict[str, float]) -> None:
    if (tensor := node.input(index)) is None or factor == 1:
        return
    if isinstance(tensor, Constant):
        model.set_constant(node, index, tensor.values * np.float32(factor))
    else:
        product = model.variable(f"{tensor.name}_times_beta", FLOAT32, tensor.shape)
        node.set_input(index, model.add(node.graph, "Mul", [tensor, np.array(factor, np.float32)], product))
        magnitudes[product.name] = magnitudes.get(tensor.name, np.inf) * abs(factor)
