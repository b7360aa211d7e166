"""The sequential fit: each layer is rounded again, for the inputs that it gets from the quantized layers before it.

Those inputs have *drifted* from FP32's. The layer's output should still be FP32's, so it takes back the part of the
drift that it can predict (Qronos, arXiv 2505.11695). A layer that adds to a skip connection does that for the skip too.

It is only for layers that read float inputs, as in INT4. Their errors are linear in the inputs, and so can be
predicted. Where the inputs are rounded too, most of the drift is noise that no weight undoes.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import CONVOLUTIONS, Layer
from onnxq.graph.linear import as_matrices, channel_counts, constant_response, from_matrices, has_factors
from onnxq.graph.per_token import biased_result
from onnxq.numerics.arrays import Array
from onnxq.numerics.moments import Moments
from onnxq.numerics.rounding import ridge_regression
from onnxq.passes.candidate import Candidate, SequentialFit
from onnxq.passes.solve import Solution
from onnxq.progress import bar
from onnxq.refine.measuring.cuts import sections_by_depth
from onnxq.refine.measuring.drift import DriftedRows, SideBySide
from onnxq.refine.measuring.layer_inputs import tunable_layers
from onnxq.refine.measuring.statistics import CONSTANTS as SAMPLING
from onnxq.refine.step import Context, Step
from onnxq.refine.techniques.compensated_rounding import is_roundable, round_layers
from onnxq.refine.trials import Scored, better_of


@dataclass(frozen=True)
class SequentialConstants:
    """The tuned constants of the sequential fit."""

    ridge: float = 3.0
    """The regression is damped by this times inputs / rows, as few rows would let it fit chance."""


CONSTANTS = SequentialConstants()


def _fit_in_sequence(best: Scored, context: Context) -> Scored:
    if best.candidate.settings.refine == "fast" or not best.candidate.plan.float_inputs:
        return best
    candidate = best.candidate.with_float_layers_planned()
    layers = _layers_to_fit(candidate)
    if len(layers) < 2:
        return best
    fit = SequentialFit(candidate.plan.quantized_names, _solution_in_sequence(candidate, layers, context))
    tried = context.trials.score("sequential fit", replace(candidate, sequential=fit), built_on=best.techniques)
    return better_of(best, tried)


STEP = Step(_fit_in_sequence)


def _layers_to_fit(candidate: Candidate) -> list[Layer]:
    """The products of the main graph that read float inputs, and whose rounding and bias are free to change."""

    def fits(layer: Layer) -> bool:
        node = layer.node
        is_plain_product = node.op not in CONVOLUTIONS and not has_factors(node)
        has_bias_correction = node.name in candidate.solution.input_shifts
        is_free = has_bias_correction and is_roundable(layer, candidate)
        reads_float = layer.data.name not in candidate.plan.sites
        return is_plain_product and is_free and reads_float and node.graph is candidate.model.graph

    return [layer for layer in tunable_layers(candidate.model, candidate.plan) if fits(layer)]


def _solution_in_sequence(candidate: Candidate, layers: list[Layer], context: Context) -> Solution:
    """Go through the model a section at a time, and fit the layers at the start of each before it runs."""
    sections = sections_by_depth(candidate, layers)
    by_section: dict[int, dict[str, list[Layer]]] = defaultdict(dict)
    for layer in layers:
        by_section[sections.section_of[layer.node.name]].setdefault(layer.data.name, []).append(layer)

    runs = SideBySide(context.measurements.data, context.measurements.relevance(candidate))
    last = max(by_section)
    for index in bar("fitting layers in sequence", "sections", range(last + 1)):
        section = sections.model(index, index)
        available = {tensor.name for tensor in section.graph.inputs}
        for name, readers in by_section[index].items():
            inputs = runs.rows(name, channel_counts(readers[0])[0]) if name in available else None
            if inputs is not None:
                skips = _skip_drifts(readers, inputs, runs, available)
                candidate = _refitted(candidate, readers, inputs, skips)
        if index < last:
            runs.advance(section, _quantized(section, candidate), sections.read_after(index))
    return candidate.solution


def _skip_drifts(
    layers: list[Layer], inputs: DriftedRows, runs: SideBySide, available: Container[str]
) -> dict[str, Array]:
    """For each layer whose result is only added to a tensor of the same positions, that tensor's drift."""
    drifts = {}
    for layer in layers:
        result = biased_result(layer.node)
        add = result.only_reader
        if add is None or add.kind != "Add" or add.other_input(result).name not in available:
            continue
        skip = runs.rows(add.other_input(result).name, channel_counts(layer)[1])
        if skip is not None and skip.positions == inputs.positions:
            drifts[layer.node.name] = skip.drift
    return drifts


def _refitted(candidate: Candidate, layers: list[Layer], inputs: DriftedRows, skips: Mapping[str, Array]) -> Candidate:
    """With new levels and biases for layers that read one input."""
    mean = inputs.rows.mean(0)
    centred = inputs.rows - mean
    moments = Moments(1, SAMPLING.widest_covariance, waiting=[centred])
    moments.flush()
    targets = {}
    for layer in layers:
        targets[layer.node.name] = _target_weight(layer, centred, moments, inputs.drift, skips.get(layer.node.name))
    weights = round_layers(candidate, layers, moments, targets)

    shifts = {}
    exact_mean = mean + inputs.drift.mean(0)
    for layer in layers:
        name = layer.node.name
        rounded = weights[name].scale.dequantize(weights[name].levels)
        shifts[name] = constant_response(layer, layer.weight, exact_mean) - constant_response(layer, rounded, mean)
        if name in skips:
            shifts[name] += skips[name].mean(0)
    solution = candidate.solution
    solution = replace(solution, weights={**solution.weights, **weights})
    solution = replace(solution, bias_shifts={**solution.bias_shifts, **shifts})
    return replace(candidate, solution=solution)


def _target_weight(layer: Layer, centred: Array, moments: Moments, drift: Array, skip_drift: Array | None) -> Array:
    """The float weight that comes nearest to FP32's output on the drifted inputs."""
    weight = as_matrices(layer, layer.weight)[0, :, :, 0]  # [outputs, inputs]
    target = weight.copy()
    for span, (scatter,) in zip(moments.spans, moments.scatters, strict=True):
        # [inputs, outputs]: the products of each input with what each output lacks.
        lacking = np.linalg.multi_dot([centred[:, span].T, drift[:, span], weight[:, span].T])
        if skip_drift is not None:  # the spans share it, as each is fitted alone
            lacking += centred[:, span].T @ skip_drift / len(moments.spans)
        target[:, span] += ridge_regression(scatter, lacking, CONSTANTS.ridge * len(scatter) / len(centred)).T
    return from_matrices(layer, target[None, :, :, None])


def _quantized(section: Model, candidate: Candidate) -> Model:
    """Its embedding tables stay float, as one may be tied to a layer of another section."""
    plan = replace(candidate.plan.only_nodes(section.nodes_by_name()), embeddings=())
    return replace(candidate, model=section, plan=plan).emit()[0]
