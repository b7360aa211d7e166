"""The bias shifts that a layer needs where its input is centred."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer, as_layer
from onnxq.graph.linear import channel_counts, constant_response
from onnxq.graph.per_token import offset_shift
from onnxq.numerics.arrays import Array
from onnxq.passes.solve import QuantizedWeight, Solution
from onnxq.storage.table import Rewrite


def allow_for_centring(model: Model, solution: Solution, rewrites: Sequence[Rewrite]) -> Solution:
    """The solution with the bias shifts that centred inputs need, in place of any that it had.

    Centring and offsets move a channel's mean far from zero, where it magnifies the weights' rounding. This needs no
    data.
    """
    nodes = model.nodes_by_name()
    shifts = {}
    for rewrite in rewrites:
        if rewrite.means is None and not rewrite.offset:
            continue
        for name in rewrite.consumers:
            weight = solution.weights.get(name)
            if weight is not None:
                shifts[name] = _bias_shift(as_layer(nodes[name]), weight, rewrite)
    return replace(solution, bias_shifts=shifts, input_shifts={})


def _bias_shift(layer: Layer, weight: QuantizedWeight, rewrite: Rewrite) -> Array:
    """What the layer's output loses when the weights' rounding errors meet the input's mean."""
    means = rewrite.means
    if means is None:  # a per-token offset moves all the channels alike
        means = np.full(channel_counts(layer)[0], -offset_shift(rewrite.offset or 0))
    weight_errors = layer.weight - weight.scale.dequantize(weight.levels)
    return constant_response(layer, weight_errors, means)
