"""Bias correction: taking the mean of each layer's quantization error out of its output."""

from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices, constant_response
from onnxq.graph.per_token import row_scaling
from onnxq.numerics.arrays import Array
from onnxq.numerics.moments import Moments
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate
from onnxq.passes.solve import input_scale
from onnxq.refine.measuring.layer_inputs import input_key, tunable_layers
from onnxq.refine.measuring.rows import row_count
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.step import LayerTechnique


@dataclass(frozen=True)
class BiasConstants:
    """The tuned constants of bias correction."""

    fewest_rows: int = 32
    """A layer needs this many input rows. A mean of fewer would add more noise than it removes."""
    standard_errors: int = 2
    """An input's mean rounding error counts as zero within this many, as noise in a bias hits every position."""


CONSTANTS = BiasConstants()


def gets_correction(layer: Layer, moments: Moments) -> bool:
    """A layer with per-token scales gets none, as its mean error is multiplied by each row's scale."""
    return moments.count >= CONSTANTS.fewest_rows and row_scaling(layer.node) is None


def _correct_biases(best: Candidate, measured: RefinementStatistics) -> Candidate | None:
    """The candidate with a shift for each layer that cancels its mean error, or None if no layer can have one."""
    solution = best.solution
    bias_shifts = dict(solution.bias_shifts)
    input_shifts = dict(solution.input_shifts)
    for layer in tunable_layers(best.model, best.plan):
        moments = measured.moments.get(input_key(layer))
        weight = solution.weights.get(layer.node.name)
        if moments is None or weight is None or not gets_correction(layer, moments):
            continue
        rounded = weight.scale.dequantize(weight.levels)
        weight_errors = as_matrices(layer, layer.weight - rounded)
        shift = _mean_response(layer, weight_errors, moments.mean)

        # An input that often holds one value, or one under half a step, is rounded the same way each time.
        input_shift = np.zeros_like(shift)
        rows = measured.rows[layer.data.name]
        scale = input_scale(layer, best.plan, solution)
        channels = weight_errors.shape[0] * weight_errors.shape[2]
        if scale and row_count(rows) >= CONSTANTS.fewest_rows and rows[0].shape[1] == channels:
            input_shift = -constant_response(layer, rounded, _mean_rounding_error(np.concatenate(rows), scale))
            shift = shift + input_shift

        if np.isfinite(shift).all():
            bias_shifts[layer.node.name] = shift
            input_shifts[layer.node.name] = input_shift
    if not input_shifts:
        return None
    return replace(best, solution=replace(solution, bias_shifts=bias_shifts, input_shifts=input_shifts))


TECHNIQUE = LayerTechnique("bias correction", _correct_biases)


def _mean_response(layer: Layer, matrices: Array, mean_input: Array) -> Array:
    """What weights of [groups, outputs, inputs, kernel] make of the layer's mean input, for each output channel."""
    flat = matrices.reshape(*matrices.shape[:2], -1)
    response = np.einsum("goi,gi->go", flat, mean_input.astype(np.float32)).reshape(-1)
    return response * layer.node.attrs.get("alpha", 1.0)


def _mean_rounding_error(rows: Array, scale: Scale) -> Array:
    """Each channel's mean error from rounding alone, shrunk to zero where chance explains it."""
    inside = rows.clip(*scale.ends).astype(np.float32)
    errors = scale.round_trip(inside) - inside
    mean = errors.mean(0, np.float64)
    chance = CONSTANTS.standard_errors**2 * errors.var(0, np.float64) / len(errors)
    return mean * np.maximum(1 - chance / np.maximum(mean**2, 1e-300), 0)
