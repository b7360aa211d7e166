"""The bias shifts that a layer needs where its input is centred."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import as_layer
from onnxq.graph.linear import channel_counts, constant_response
from onnxq.graph.per_token import offset_shift
from onnxq.passes.solve import Solution
from onnxq.storage.table import Rewrite


def allow_for_centring(model: Model, solution: Solution, rewrites: Sequence[Rewrite]) -> Solution:
    """The solution with the bias shifts that centred inputs need.

    Centring and offsets move a channel's mean far from zero, where it magnifies the weights' rounding. This needs no
    data.
    """
    nodes, shifts = model.nodes_by_name(), {}
    for rewrite in rewrites:
        for name in rewrite.consumers:
            if (rewrite.means is not None or rewrite.offset) and (weight := solution.weights.get(name)) is not None:
                layer, means = as_layer(nodes[name]), rewrite.means
                if means is None:
                    means = np.full(channel_counts(layer)[0], -offset_shift(rewrite.offset or 0))
                shifts[name] = constant_response(layer, layer.weight - weight.scale.dequantize(weight.levels), means)
    return replace(solution, bias_shifts=shifts, input_shifts={})
