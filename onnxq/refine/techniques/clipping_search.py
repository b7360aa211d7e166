"""The clipping search, for weights in blocks: each block's range is narrowed where that lowers its error.

Each input channel's error is weighted by the variance of what it multiplies (AWQ, arXiv 2306.00978). The search itself
is in `numerics/clipping.py`.
"""

from onnxq.graph.layers import Layer
from onnxq.numerics.clipping import least_error_scale
from onnxq.passes.candidate import Candidate
from onnxq.passes.solve import QuantizedWeight, storable
from onnxq.progress import bar
from onnxq.refine.measuring.layer_inputs import tunable_layers
from onnxq.refine.measuring.rows import channel_variances
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.step import LayerTechnique


def _clip_blocks(best: Candidate, measured: RefinementStatistics) -> Candidate | None:
    clipped = {}
    for layer in bar("clipping weights", "layers", _layers_with_free_blocks(best)):
        variances = channel_variances(measured.rows.get(layer.data.name, ()))
        if variances is not None:
            spec = best.plan.weights[layer.node.name]
            scale = storable(least_error_scale(layer.weight, spec, variances), best.settings)
            clipped[layer.node.name] = QuantizedWeight(scale, scale.quantize(layer.weight))
    return best.with_weights(clipped) if clipped else None


TECHNIQUE = LayerTechnique("clipping search", _clip_blocks)


def _layers_with_free_blocks(candidate: Candidate) -> list[Layer]:
    """The layers whose weights have a scale for each block, unless those scales are given."""
    in_blocks = {name for name, spec in candidate.plan.weights.items() if spec.granularity.block}
    free = in_blocks - candidate.frozen.weights.keys()
    return [layer for layer in tunable_layers(candidate.model, candidate.plan) if layer.node.name in free]
