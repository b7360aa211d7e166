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
    magnitudes = dict(magnitudes)
    corrections = recorded_corrections(model)
    gemms = [node for node in model.nodes() if _has_removable_factors(node)]
    for gemm in gemms:
        alpha = gemm.attrs.pop("alpha", 1.0)
        beta = gemm.attrs.pop("beta", 1.0)
        float_weights = [index for index in (1, 0) if isinstance(gemm.inputs[index], Constant)]
        if float_weights:
            _multiply_input(model, gemm, float_weights[0], alpha, magnitudes)
        elif alpha != 1:
            # The Mul scales the bias too, so the bias and its recorded correction are divided by alpha.
            _multiply_output(model, gemm, alpha, magnitudes)
            beta /= alpha
            if gemm.name in corrections:
                record_corrections(model, {gemm.name: corrections[gemm.name] / alpha})
        _multiply_input(model, gemm, 2, beta, magnitudes)
    if gemms:
        model.tidy()
    return magnitudes


def _has_removable_factors(node: Node) -> bool:
    return has_factors(node) and node.outputs[0].dtype == FLOAT32 and node.attrs.get("alpha", 1) != 0


def _multiply_output(model: Model, node: Node, factor: float, magnitudes: dict[str, float]) -> None:
    result = node.outputs[0]
    unscaled = model.variable(f"{result.name}_before_alpha", FLOAT32, result.shape)
    node.outputs[0] = unscaled
    model.add(node.graph, "Mul", [unscaled, np.array(factor, np.float32)], result)
    magnitudes[unscaled.name] = magnitudes.get(result.name, np.inf) / abs(factor)


def _multiply_input(model: Model, node: Node, index: int, factor: float, magnitudes: dict[str, float]) -> None:
    tensor = node.input(index)
    if tensor is None or factor == 1:
        return
    if isinstance(tensor, Constant):
        model.set_constant(node, index, tensor.values * np.float32(factor))
    else:
        product = model.variable(f"{tensor.name}_times_beta", FLOAT32, tensor.shape)
        model.add(node.graph, "Mul", [tensor, np.array(factor, np.float32)], product)
        node.set_input(index, product)
        magnitudes[product.name] = magnitudes.get(tensor.name, np.inf) * abs(factor)
