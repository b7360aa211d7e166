"""The whole job of `quantize`, from the loaded model to the finished one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnxq.data.dims import AxisRanges
from onnxq.graph.ir import Model
from onnxq.options.recipe import Recipe
from onnxq.options.resolve import resolve
from onnxq.pipeline.all_tensors import with_every_activation
from onnxq.pipeline.assessment import assess
from onnxq.pipeline.calibration import calibrate
from onnxq.pipeline.data_split import split_data
from onnxq.pipeline.details import report_details
from onnxq.pipeline.finishing import Finisher, input_profile, rejoined
from onnxq.pipeline.judging import judges_for, require_provable
from onnxq.pipeline.planning import prepare_and_plan
from onnxq.pipeline.remainder import measure_remainder
from onnxq.pipeline.request import Request, job_of, runnable_part
from onnxq.pipeline.reverting import meet_gates, rebuilding_recipe, with_reverted_layers
from onnxq.pipeline.summary import summarize
from onnxq.pipeline.timing import require_tunable, tuned
from onnxq.results.details import ReportDetails
from onnxq.results.summary import Summary
from onnxq.storage.table import Table


@dataclass(frozen=True)
class Outcome:
    """A quantized model, and all that goes with it."""

    model: Model
    table: Table
    summary: Summary
    recipe: Recipe | None
    """After a budget or tuning: the recipe that gives the same model with no search."""
    details: Callable[[], ReportDetails]
    """Measures what only the HTML report shows."""
    files_read: list[Path]
    declared: AxisRanges
    """The ranges of `--dim`."""


def quantize(request: Request) -> Outcome:
    """Quantize a model and judge the result."""
    # Settle what to work on: the part of the graph that onnxruntime can run, the options, and the samples.
    cut = runnable_part(request)
    options = resolve(request.recipe, job_of(request, cut, "quantize"))
    if request.tune:
        require_tunable(options.settings, request.builder)
    split = split_data(cut.front, options.settings, request, needs_held_out=bool(request.gates))
    require_provable(request.gates, split)

    # Choose the layers to quantize, and then their scales.
    planning = prepare_and_plan(cut, options, split)
    prepared = planning.prepared
    calibrated, trials = calibrate(planning.planned, prepared, split, request)
    judges = judges_for(split, request.gates, prepared.multiply_adds)

    # Choose what stays in float: FP32 nodes in the FP16 remainder, and the layers that are slow or too inaccurate.
    remainder = measure_remainder(calibrated, trials, split, judges)
    finisher = Finisher(prepared, input_profile(prepared.source, split, request), remainder)
    candidate = with_reverted_layers(calibrated, prepared)  # by the recipe of an earlier search
    if request.tune:
        candidate = tuned(candidate, finisher, judges, request.builder)
    chosen, ranking = meet_gates(candidate, request.gates, finisher, judges)

    # Write the Q/DQ nodes, and measure the finished model's accuracy and speed.
    finished = finisher.finish(chosen)
    assessment = assess(finished.model, prepared.settings, cut, judges, request)
    if prepared.settings.all_tensors:
        finished = with_every_activation(finished, prepared, split.calibration, request)

    # Reattach the part of the graph that onnxruntime cannot run, and report.
    whole = rejoined(finished, cut)
    summary = summarize(whole, assessment, trials, planning, cut, split, request)
    was_searched = bool(request.gates) or request.tune
    return Outcome(
        whole.model,
        whole.table,
        summary,
        recipe=rebuilding_recipe(prepared.model, chosen, split.sets_aside) if was_searched else None,
        details=partial(report_details, prepared, candidate, finished, judges, ranking, summary),
        files_read=[*cut.front.files, *split.files],
        declared=finished.profile.declared,
    )
