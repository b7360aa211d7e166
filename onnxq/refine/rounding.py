"""Rounding each layer's weights so that their errors cancel on the inputs that it really gets."""

from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices, from_matrices
from onnxq.graph.per_token import row_scaling
from onnxq.numerics.arrays import Array
from onnxq.numerics.moments import Moments
from onnxq.numerics.rounding import compensated_levels, error_feedback
from onnxq.numerics.scale import Scale
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution, input_scale
from onnxq.progress import bar
from onnxq.refine.statistics import RefinementStatistics, input_key, tunable_layers

_SHRINKAGE = 0.15  # towards the diagonal, for each input per row seen: few rows make chance correlations


def compensate_rounding(model: Model, plan: Plan, solution: Solution, measured: RefinementStatistics) -> Solution:
    """The solution with its weights rounded by GPTQ.

    A weight that several layers share stays as it is, since it would have to be stored once for each.
    """
    by_input: dict[str, list[Layer]] = {}
    for layer in tunable_layers(model, plan):
        if len(layer.node.inputs[1].readers) == 1 and layer.node.name in solution.weights:
            by_input.setdefault(input_key(layer), []).append(layer)
    weights = dict(solution.weights)
    for key, layers in bar("rounding weights", "layers", by_input.items()):
        moments = measured.moments.get(key)
        if moments is not None and moments.scatters and all(np.isfinite(x).all() for x in moments.scatters):
            scale = input_scale(layers[0], plan, solution)
            by_token = row_scaling(layers[0].node) is not None
            noise = 0 if by_token or scale is None else float(scale.format.noise(scale.step.astype(np.float64)))
            is_corrected = not by_token and all(layer.node.name in solution.bias_shifts for layer in layers)
            weights |= _rounded(layers, [weights[layer.node.name] for layer in layers], moments, noise, is_corrected)
    return replace(solution, weights=weights)


def _rounded(
    layers: list[Layer], nearest: list[QuantizedWeight], moments: Moments, noise: float, is_corrected: bool
) -> dict[str, QuantizedWeight]:
    """Unless a bias correction takes out the error that the inputs' mean causes, rounding must keep that small too."""
    levels = [as_matrices(x, old.levels).copy() for x, old in zip(layers, nearest, strict=True)]
    flat = [matrices.reshape(*matrices.shape[:2], -1) for matrices in levels]
    exact = [as_matrices(x, old.scale.in_levels(x.weight)) for x, old in zip(layers, nearest, strict=True)]
    exact = [matrices.reshape(*matrices.shape[:2], -1) for matrices in exact]
    steps = [_varying_steps(x, old.scale) for x, old in zip(layers, nearest, strict=True)]
    for span, scatter in zip(moments.spans, moments.scatters, strict=True):
        try:
            shrinkage = _SHRINKAGE * len(scatter[0]) / moments.count
            mean = None if is_corrected else moments.mean[:, span]
            order, feedback = error_feedback(scatter / moments.count, noise, shrinkage, mean)
        except np.linalg.LinAlgError:
            continue  # these weights stay at their nearest levels
        for wanted, rows, old, units in zip(exact, flat, nearest, steps, strict=True):
            units = None if units is None else units[:, :, span]
            rows[:, :, span] = compensated_levels(wanted[:, :, span], order, feedback, old.scale.format, units)
    return {
        layer.node.name: QuantizedWeight(old.scale, np.ascontiguousarray(from_matrices(layer, new)), is_nearest=False)
        for layer, old, new in zip(layers, nearest, levels, strict=True)
    }


def _varying_steps(layer: Layer, scale: Scale) -> Array | None:
    """Each weight's step as [1, outputs, K], where the scales are in blocks."""
    if scale.granularity.block is None:
        return None
    return as_matrices(layer, scale.granularity.broadcast(scale.step, layer.weight.shape))[..., 0]
