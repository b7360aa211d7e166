"""How far a fine-tuned model's weights have moved from the frozen scales of a table."""

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate
from onnxq.results.summary import Drift


def weight_drifts(candidate: Candidate) -> list[Drift]:
    """The drift of each weight and each embedding table."""
    weights = candidate.solution.weights
    layers = [layer for layer in candidate.plan.quantized_layers(candidate.model) if layer.has_float_weight]
    drifts = [_drift(layer.node.name, layer.weight, weights[layer.node.name].scale) for layer in layers]
    nodes = candidate.model.nodes_by_name()
    for name in candidate.plan.embeddings:
        if name in candidate.frozen.weights:  # a tied one drifts with its layer
            table = nodes[name].inputs[0].values
            factors = weights[name].factors
            drifts.append(_drift(name, table if factors is None else table / factors, weights[name].scale))
    return drifts


def _drift(name: str, values: Array, scale: Scale) -> Drift:
    levels = scale.in_levels(values)
    clipped = np.count_nonzero((levels > scale.format.high + 0.5) | (levels < scale.format.low - 0.5))
    largest_levels = scale.granularity.reduce(np.maximum, np.abs(levels))
    used = np.minimum(largest_levels / scale.format.high, 1)
    unused = 1 - used[used > 0].mean() if used.any() else 0
    return Drift(name, float(100 * clipped / levels.size), float(100 * unused), bool(scale.granularity.block))
