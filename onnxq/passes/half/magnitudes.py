"""The largest magnitude of each tensor of a quantized model, and whether FP16 holds that.

Magnitudes are measured on the float model. Those of the tensors that were added since, or that were not measured,
follow from their neighbours.
"""

import math
from collections.abc import Mapping

from onnxq.graph.ir import Constant, Model, Tensor
from onnxq.graph.masks import mask_tensors
from onnxq.graph.quantizers import quantizer_encoding
from onnxq.numerics import half
from onnxq.numerics.arrays import largest_magnitude
from onnxq.passes.collect import SAME_VALUES

LEAST_MAGNITUDE = 2.0**-12  # FP16's smallest step is then still 1/4096 of the range
_HEADROOM = 4  # for inputs larger than any that calibration saw


def tensor_magnitudes(model: Model, measured: Mapping[str, float]) -> dict[Tensor, float]:
    """The largest magnitude of each activation for which one is known. A mask's is infinite."""
    nodes = model.nodes()
    known = {tensor: measured[name] for name, tensor in model.tensors().items() if name in measured}
    for node in nodes:
        result = node.outputs[0]
        if node.kind == "DequantizeLinear":
            largest_level = quantizer_encoding(node).largest_level
            known[result] = largest_level * float(node.inputs[1].values.max())
        elif node.kind in SAME_VALUES and node.inputs[0] in known:
            known[result] = known[node.inputs[0]]
        elif node.kind == "Add" and result in known and (bias := node.constant(1)) is not None:
            # Where bias correction added this node, only the sum was measured.
            known.setdefault(node.inputs[0], known[result] + float(largest_magnitude(bias)))
    return known | dict.fromkeys(mask_tensors(nodes), math.inf)


def fits_half(tensor: Tensor, magnitudes: Mapping[Tensor, float]) -> bool:
    """Whether a tensor is neither too large for FP16 nor too small. One of unknown magnitude does not fit."""
    if isinstance(tensor, Constant):
        largest = float(largest_magnitude(tensor.values))
        limit = half.LARGEST
    else:
        largest = magnitudes.get(tensor, math.inf)
        limit = half.LARGEST / _HEADROOM
    return largest == 0 or LEAST_MAGNITUDE <= largest <= limit
