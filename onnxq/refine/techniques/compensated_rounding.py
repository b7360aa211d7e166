"""Compensated rounding (GPTQ): rounding a layer's weights so that their errors cancel on its real inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices, from_matrices
from onnxq.graph.per_token import row_scaling
from onnxq.graph.twins import other_weight_readers
from onnxq.numerics.arrays import Array
from onnxq.numerics.moments import Moments
from onnxq.numerics.rounding import compensated_levels, error_feedback
from onnxq.passes.candidate import Candidate
from onnxq.passes.solve import QuantizedWeight, input_scale
from onnxq.progress import bar
from onnxq.refine.measuring.layer_inputs import input_key, tunable_layers
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.step import LayerTechnique
from onnxq.refine.techniques.bias_correction import gets_correction


@dataclass(frozen=True)
class RoundingConstants:
    """The tuned constants of compensated rounding."""

    shrinkage: float = 0.15
    """A covariance is shrunk towards its diagonal by this times inputs / rows. Few rows make chance correlations."""


CONSTANTS = RoundingConstants()


def _compensate(best: Candidate, measured: RefinementStatistics) -> Candidate | None:
    if best.settings.refine == "fast":
        return None
    weights: dict[str, QuantizedWeight] = {}
    tied = best.tied_layers()
    for key, layers in bar("rounding weights", "layers", _layers_by_input(best).items()):
        moments = measured.moments.get(key)
        if moments is not None and _has_covariance(moments):
            targets = {layer.node.name: layer.weight for layer in layers}
            weights |= round_layers(best, layers, moments, targets, is_tied=not tied.isdisjoint(targets))
    return best.with_weights(weights) if weights else None


TECHNIQUE = LayerTechnique("compensated rounding", _compensate)


def is_roundable(layer: Layer, candidate: Candidate) -> bool:
    """A shared weight is left alone, or it would be stored once for each layer."""
    return not other_weight_readers(layer) and layer.node.name in candidate.solution.weights


def _layers_by_input(candidate: Candidate) -> dict[str, list[Layer]]:
    """The layers to round, by `input_key`."""
    by_input: dict[str, list[Layer]] = {}
    for layer in tunable_layers(candidate.model, candidate.plan):
        if is_roundable(layer, candidate):
            by_input.setdefault(input_key(layer), []).append(layer)
    return by_input


def _has_covariance(moments: Moments) -> bool:
    return bool(moments.scatters) and all(np.isfinite(scatter).all() for scatter in moments.scatters)


def round_layers(
    candidate: Candidate, layers: list[Layer], moments: Moments, targets: Mapping[str, Array], *, is_tied: bool = False
) -> dict[str, QuantizedWeight]:
    """New levels for layers that read one input, which act on it as nearly as they can like the float `targets`.

    The input's covariance is in diagonal blocks, each for a span of it. Compensation adds to each weight's own error,
    which a tied table's lookups would see. So there that error counts as much as the outputs'.
    """
    solution = candidate.solution
    scale = input_scale(layers[0], candidate.plan, solution)
    by_token = row_scaling(layers[0].node) is not None
    input_noise = 0 if by_token or scale is None else float(scale.format.noise(scale.step.astype(np.float64)))
    has_bias_shifts = gets_correction(layers[0], moments)

    roundings = [_WeightRounding(one, solution.weights[one.node.name], targets[one.node.name]) for one in layers]
    for span, scatter in zip(moments.spans, moments.scatters, strict=True):
        shrinkage = CONSTANTS.shrinkage * len(scatter[0]) / moments.count
        # Unless a bias shift takes out the error that the input's mean causes, rounding must keep that small too.
        mean = None if has_bias_shifts else moments.mean[:, span]
        own_error = float(np.einsum("gii->gi", scatter).mean()) / moments.count if is_tied else 0
        try:
            order, feedback = error_feedback(scatter / moments.count, input_noise + own_error, shrinkage, mean)
        except np.linalg.LinAlgError:
            continue  # these weights stay at their nearest levels
        for rounding in roundings:
            rounding.round_span(span, order, feedback)
    return {rounding.layer.node.name: rounding.result() for rounding in roundings}


class _WeightRounding:
    """One layer's levels while they are chosen. They start as the nearest ones."""

    def __init__(self, layer: Layer, nearest: QuantizedWeight, target: Array) -> None:
        self.layer = layer
        self._scale = scale = nearest.scale
        self._levels = as_matrices(layer, nearest.levels).copy()
        self._exact = _flat(as_matrices(layer, scale.in_levels(target)))
        self._steps: Array | None = None
        """Each weight's step as [1, outputs, inputs], if the scales are in blocks."""
        if scale.granularity.block is not None:
            self._steps = as_matrices(layer, scale.granularity.broadcast(scale.step, layer.weight.shape))[..., 0]

    def round_span(self, span: slice, order: Array, feedback: Array) -> None:
        steps = None if self._steps is None else self._steps[:, :, span]
        levels = compensated_levels(self._exact[:, :, span], order, feedback, self._scale.format, steps)
        _flat(self._levels)[:, :, span] = levels

    def result(self) -> QuantizedWeight:
        levels = np.ascontiguousarray(from_matrices(self.layer, self._levels))
        return QuantizedWeight(self._scale, levels, is_nearest=False)


def _flat(matrices: Array) -> Array:
    """[groups, outputs, inputs, kernel] as [groups, outputs, inputs * kernel]. Of a contiguous array, it is a view."""
    return matrices.reshape(*matrices.shape[:2], -1)
