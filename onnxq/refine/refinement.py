"""Running refinement's steps in order.

A technique that lowers a layer's own error can raise the model's, so each is judged at the outputs, on samples that are
set aside.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from onnxq.evaluation.evaluator import Evaluator
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import collect
from onnxq.progress import bar
from onnxq.refine.measurements import Measurements
from onnxq.refine.step import Context, State
from onnxq.refine.steps import STEPS
from onnxq.refine.trials import Trials
from onnxq.results.summary import Trial
from onnxq.runtime.executor import CalibrationData


def refine(
    planned: PlannedModel,
    data: CalibrationData,
    evaluator: Evaluator,
    multiply_adds: Mapping[str, float],
    more_samples: Callable[[], Evaluator | None] = lambda: None,
) -> tuple[Candidate, list[Trial]]:
    """The best candidate, with its float layers in its plan, and all the trials.

    `evaluator` has the samples that judge the trials. `more_samples` gives a larger set, if there is one.
    """
    measurements = Measurements(planned, data, evaluator)
    planned = planned.without_unusable(measurements.first.statistics)
    planned = planned.without_short_attention(data.samples.profile.shapes)
    for step in STEPS:
        planned = step.prepare(planned)

    with bar("refining", "trials") as progress:
        trials = Trials(evaluator, on_trial=progress.update)
        context = Context(planned, data, evaluator, more_samples, multiply_adds, measurements, trials)
        textbook = trials.score("textbook calibration", planned.solved(measurements.first.at_all_positions))
        state = State(best=textbook, textbook=textbook, ranged=textbook)
        for step in STEPS:
            state = step.run(state, context)

    candidate = _with_magnitudes(state.best.candidate.with_float_layers_planned(), data)
    return candidate, trials.listed(winner=state.best)


def _with_magnitudes(candidate: Candidate, data: CalibrationData) -> Candidate:
    """An FP16 remainder needs each tensor's largest magnitude. If no step's pass measured those, one more does."""
    if candidate.settings.remainder != "fp16" or candidate.statistics.magnitudes:
        return candidate
    magnitudes = data.run_pass(partial(collect, candidate.model, {}, True)).magnitudes
    return replace(candidate, statistics=replace(candidate.statistics, magnitudes=magnitudes))
