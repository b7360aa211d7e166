"""Rounding each layer's weights so that their errors cancel on the inputs that it really gets."""

from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices, from_matrices
from onnxq.numerics.moments import Moments
from onnxq.numerics.rounding import compensated_levels, error_feedback
from onnxq.passes.plan import Plan
from onnxq.passes.refine.statistics import RefinementStatistics, input_key, tunable_layers
from onnxq.passes.solve import QuantizedWeight, Solution
from onnxq.progress import bar

_SHRINKAGE = 0.3  # towards the diagonal, for each input per row seen: few rows make chance correlations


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
            scale = solution.activations[layers[0].data.name]
            noise = float(scale.format.noise(scale.step.astype(np.float64)))
            weights |= _rounded(layers, [weights[layer.node.name] for layer in layers], moments, noise)
    return replace(solution, weights=weights)


def _rounded(
    layers: list[Layer], nearest: list[QuantizedWeight], moments: Moments, noise: float
) -> dict[str, QuantizedWeight]:
    levels = [as_matrices(x, old.levels).copy() for x, old in zip(layers, nearest, strict=True)]
    flat = [matrices.reshape(*matrices.shape[:2], -1) for matrices in levels]
    exact = [as_matrices(x, old.scale.in_levels(x.weight)) for x, old in zip(layers, nearest, strict=True)]
    exact = [matrices.reshape(*matrices.shape[:2], -1) for matrices in exact]
    for span, scatter in zip(moments.spans, moments.scatters, strict=True):
        try:
            shrinkage = _SHRINKAGE * len(scatter[0]) / moments.count
            order, feedback = error_feedback(scatter / moments.count, noise, shrinkage)
        except np.linalg.LinAlgError:
            continue  # these weights stay at their nearest levels
        for wanted, rows, old in zip(exact, flat, nearest, strict=True):
            rows[:, :, span] = compensated_levels(wanted[:, :, span], order, feedback, old.scale.format)
    return {
        layer.node.name: QuantizedWeight(old.scale, np.ascontiguousarray(from_matrices(layer, new)), is_nearest=False)
        for layer, old, new in zip(layers, nearest, levels, strict=True)
    }
