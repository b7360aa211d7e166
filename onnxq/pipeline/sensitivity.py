"""The whole job of `sensitivity`: calibrate as `quantize` does, and then rank the layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnxq.errors import Error
from onnxq.options.resolve import resolve
from onnxq.pipeline.calibration import calibrate
from onnxq.pipeline.data_split import split_data
from onnxq.pipeline.details import report_details
from onnxq.pipeline.finishing import Finisher, input_profile
from onnxq.pipeline.judging import judges_for, require_task
from onnxq.pipeline.planning import prepare_and_plan
from onnxq.pipeline.remainder import Remainder
from onnxq.pipeline.request import Request, job_of, runnable_part
from onnxq.pipeline.reverting import with_reverted_layers
from onnxq.results.details import ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.search.sensitivity import rank_layers


@dataclass(frozen=True)
class Ranking:
    """The ranked layers, and all that goes with them."""

    result: Sensitivity
    details: Callable[[], ReportDetails]
    """Measures what only the HTML report shows."""
    files_read: list[Path]


def sensitivity(request: Request, rank_by: str) -> Ranking:
    """Rank the layers by the error at the outputs when only that one is quantized. The request must have samples."""
    cut = runnable_part(request)
    options = resolve(request.recipe, job_of(request, cut, "sensitivity"))
    if not any(layer_format.quantizes_weights for layer_format in options.settings.formats):
        raise Error(
            "`sensitivity` ranks quantized layers, and the format fp16 has none. Use --format int8, fp8 or int4, or "
            "`onnxq compare --layers` on the FP16 model"
        )
    split = split_data(cut.front, options.settings, request, needs_held_out=True)
    if rank_by == "score":
        require_task("--rank-by score", split)

    planning = prepare_and_plan(cut, options, split)
    prepared = planning.prepared
    calibrated, _ = calibrate(planning.planned, prepared, split, request)
    candidate = with_reverted_layers(calibrated, prepared)
    judges = judges_for(split, request.gates, prepared.multiply_adds)
    assert judges is not None

    ranking = rank_layers(candidate, judges.evaluator, prepared.multiply_adds, split.executor, rank_by)
    finisher = Finisher(prepared, input_profile(prepared.source, split, request), Remainder())
    together = judges.judge(finisher.model_of(candidate), cut.ops)
    result = replace(ranking, together=together, warnings=[*planning.warnings, *cut.warnings])
    details = partial(report_details, prepared, candidate, None, judges, result)
    return Ranking(result, details, [*cut.front.files, *split.files])
