"""Choosing each range by the error that it would cause in the next layer's output, also on samples not yet seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.linear import as_matrices, is_linear_map
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.ranges import squared_errors
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.plan import Plan
from onnxq.refine.measuring.statistics import RefinementStatistics


@dataclass(frozen=True)
class RangeConstants:
    """The tuned constants of the range search."""

    clipping_weight: float = 2.0
    """How much more clipping error counts than rounding error.

    Rounding noise averages out in later layers. Clipping always errs one way, and on the values that matter most.
    """
    widest_octave: int = 1
    """The widest threshold tried is 2 ** this times the largest magnitude seen, as unseen samples may go further."""
    narrowest_octave: int = -5
    """The same for the narrowest threshold."""
    threshold_count: int = 73
    """How many thresholds are tried, which makes twelve to an octave."""


CONSTANTS = RangeConstants()


def search_ranges(planned: PlannedModel, measured: RefinementStatistics) -> Candidate:
    """The candidate whose ranges harm the next layer least, where the method is `auto`."""
    search = partial(_least_harmful_threshold, measured, _channel_gains(planned.model, planned.plan))
    return planned.solved(measured.statistics, search=search)


def _channel_gains(model: Model, plan: Plan) -> dict[str, Array]:
    """How much of the noise in each channel of a tensor its layers pass on."""
    gains: dict[str, Array] = {}
    for layer in filter(is_linear_map, plan.quantized_layers(model)):
        name = layer.data.name
        matrices = as_matrices(layer, layer.weight)
        layer_gains = np.einsum("goik,goik->gi", matrices, matrices).reshape(-1).astype(np.float64)
        agrees_with_others = name not in gains or gains[name].shape == layer_gains.shape
        if layer_gains.any() and np.isfinite(layer_gains).all() and agrees_with_others:
            gains[name] = gains.get(name, 0) + layer_gains / layer_gains.mean()
    return gains


def _least_harmful_threshold(
    measured: RefinementStatistics, gains: Mapping[str, Array], group: Sequence[str], number_format: NumberFormat
) -> float:
    """The threshold for a group of tensors whose rounding and clipping add the least noise after them."""
    histograms = measured.statistics.histograms
    octaves = np.linspace(CONSTANTS.widest_octave, CONSTANTS.narrowest_octave, CONSTANTS.threshold_count)
    thresholds = max(histograms[name].amax for name in group) * 2.0**octaves
    harm = np.zeros(len(thresholds))
    for name in group:
        histogram = histograms[name]
        rounding, clipping = squared_errors(histogram, thresholds, number_format)
        clipping = CONSTANTS.clipping_weight * clipping
        channels = measured.channels.get(name)
        if channels is not None and channels.is_finite:
            clipping = _clipping_by_channel(clipping, thresholds, channels, gains.get(name))
        signal = histogram.counts @ histogram.edges[1:] ** 2
        harm += (rounding + clipping) / signal
    return float(thresholds[np.argmin(harm)])


def _clipping_by_channel(clipping: Array, thresholds: Array, channels: ChannelStatistics, gains: Array | None) -> Array:
    """Each threshold's clipping error, weighted by the gains of the channels that it clips, plus that of new data."""
    if gains is None or gains.shape != channels.activity.shape:
        gains = np.ones_like(channels.activity)
    weights = gains / np.average(gains, weights=channels.activity)
    largest = channels.peaks[:, 0].max(0)
    excess = np.square(np.maximum(largest - thresholds[:, None], 0)) + 1e-300  # [thresholds, channels]
    seen = clipping * (excess @ weights) / excess.sum(1)
    unseen = channels.clipped_together * channels.unseen_clipping(thresholds) @ weights
    return seen + unseen
