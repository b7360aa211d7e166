"""Running refinement's steps in order. Only samples that calibrate are used, so those set aside stay a fair test."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.spill import spill_weights
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import collect
from onnxq.refine.measurements import Measurements
from onnxq.refine.step import Context
from onnxq.refine.steps import LAYER_TECHNIQUES, REWRITES, STEPS
from onnxq.refine.trials import Trials
from onnxq.results.summary import Trial
from onnxq.runtime.executor import CalibrationData


def refine(
    planned: PlannedModel, data: CalibrationData, evaluator: Evaluator, multiply_adds: Mapping[str, float]
) -> tuple[Candidate, list[Trial]]:
    """The best candidate, with its float layers in its plan, and all the trials. `evaluator` scores those."""
    spill_weights(planned.model)
    measurements = Measurements(planned, data, evaluator)
    planned = planned.without_unusable(measurements.first.statistics)
    planned = planned.without_short_attention(data.samples.profile.shapes)
    for step in STEPS:
        planned = step.prepare(planned)

    context = Context(planned, evaluator, multiply_adds, measurements, Trials(evaluator), REWRITES, LAYER_TECHNIQUES)
    best = context.trials.score_baseline(context.textbook())
    for step in STEPS:
        best = step.run(best, context)

    candidate = _with_magnitudes(best.candidate.with_float_layers_planned(), data)
    return candidate, context.trials.listed(winner=best)


def _with_magnitudes(candidate: Candidate, data: CalibrationData) -> Candidate:
    """An FP16 remainder needs each tensor's largest magnitude. If no step's pass measured those, one more does."""
    if candidate.settings.remainder != "fp16" or candidate.statistics.magnitudes:
        return candidate
    magnitudes = data.run_pass(partial(collect, candidate.model, {}, True)).magnitudes
    return replace(candidate, statistics=replace(candidate.statistics, magnitudes=magnitudes))
