"""Choosing each range by the error that it would cause in the next layer's output, also on samples not yet seen."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.linear import as_matrices, is_linear_map
from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.ranges import squared_errors
from onnxq.passes.plan import Plan
from onnxq.refine.statistics import RefinementStatistics

# Rounding noise averages out in later layers. Clipping always errs one way, and on the values that say the most.
_CLIPPING_WEIGHT = 2.0
_CANDIDATES = 2.0 ** np.linspace(1, -5, 73)


def channel_gains(model: Model, plan: Plan) -> dict[str, Array]:
    """How much of the noise in each channel of a tensor its layers pass on."""
    gains: dict[str, Array] = {}
    for layer in filter(is_linear_map, plan.quantized_layers(model)):
        matrices = as_matrices(layer, layer.weight)
        own = np.einsum("goik,goik->gi", matrices, matrices).reshape(-1).astype(np.float64)
        if own.any() and np.isfinite(own).all() and gains.get(layer.data.name, own).shape == own.shape:
            gains[layer.data.name] = gains.get(layer.data.name, 0) + own / own.mean()
    return gains


def least_harmful_threshold(
    measured: RefinementStatistics, gains: Mapping[str, Array], group: Sequence[str], number_format: NumberFormat
) -> float:
    """The threshold for a group of tensors whose rounding and clipping add the least noise after them."""
    histograms = measured.statistics.histograms
    thresholds = max(histograms[name].amax for name in group) * _CANDIDATES
    harm = np.zeros(len(thresholds))
    for name in group:
        histogram, summary = histograms[name], measured.channels.get(name)
        rounding, clipping = squared_errors(histogram, thresholds, number_format)
        clipping = _CLIPPING_WEIGHT * clipping
        if summary is not None and summary.is_finite:
            fits = name in gains and gains[name].shape == summary.activity.shape
            weights = gains[name] if fits else np.ones_like(summary.activity)
            weights = weights / np.average(weights, weights=summary.activity)
            unseen = summary.unseen_clipping(thresholds)
            over = np.square(np.maximum(summary.peaks[:, 0].max(0) - thresholds[:, None], 0)) + 1e-300
            clipping = clipping * (over @ weights) / over.sum(1) + summary.clipped_together * unseen @ weights
        harm += (rounding + clipping) / (histogram.counts @ histogram.edges[1:] ** 2)
    return float(thresholds[np.argmin(harm)])
