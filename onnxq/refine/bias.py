"""Bias correction: taking the mean of each layer's quantization error out of its output."""

from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.linear import as_matrices, constant_response
from onnxq.graph.per_token import row_scaling
from onnxq.numerics.arrays import Array
from onnxq.passes.plan import Plan
from onnxq.passes.solve import Solution, input_scale
from onnxq.refine.statistics import RefinementStatistics, input_key, tunable_layers

_FEWEST_ROWS = 32  # a mean of fewer would add more noise than it removes
_STANDARD_ERRORS = 2


def correct_biases(model: Model, plan: Plan, solution: Solution, measured: RefinementStatistics) -> Solution:
    """The solution with a shift for each layer that cancels its mean error.

    A layer with per-token scales gets none, as its mean error is multiplied by each row's scale.
    """
    shifts, input_shifts = dict(solution.bias_shifts), dict(solution.input_shifts)
    for layer in tunable_layers(model, plan):
        moments, weight = measured.moments.get(input_key(layer)), solution.weights.get(layer.node.name)
        if moments is None or weight is None or moments.count < _FEWEST_ROWS or row_scaling(layer.node):
            continue
        rounded = weight.scale.dequantize(weight.levels)
        lost = as_matrices(layer, layer.weight - rounded)
        shift = np.einsum("goi,gi->go", lost.reshape(*lost.shape[:2], -1), moments.mean.astype(np.float32)).reshape(-1)
        shift = shift * layer.node.attrs.get("alpha", 1.0)
        # An input that often holds one value, or one under half a step, is rounded the same way each time.
        rows, scale = measured.rows[layer.data.name], input_scale(layer, plan, solution)
        for_input = np.zeros_like(shift)
        if scale and sum(map(len, rows)) >= _FEWEST_ROWS and rows[0].shape[1] == lost.shape[0] * lost.shape[2]:
            inside = np.concatenate(rows).clip(*scale.ends).astype(np.float32)
            for_input = -constant_response(layer, rounded, _significant_mean(scale.round_trip(inside) - inside))
            shift = shift + for_input
        if np.isfinite(shift).all():
            shifts[layer.node.name], input_shifts[layer.node.name] = shift, for_input
    return replace(solution, bias_shifts=shifts, input_shifts=input_shifts)


def _significant_mean(errors: Array) -> Array:
    """Each column's mean, shrunk to zero where chance explains it. Noise in a bias is the same at every position."""
    mean = errors.mean(0, np.float64)
    chance = _STANDARD_ERRORS**2 * errors.var(0, np.float64) / len(errors)
    return mean * np.maximum(1 - chance / np.maximum(mean**2, 1e-300), 0)
