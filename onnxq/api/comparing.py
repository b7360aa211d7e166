"""`onnxq.compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of, open_model, paths_among
from onnxq.api.results import ComparisonResult
from onnxq.data.text import text_mask
from onnxq.evaluation.compare import compare_models, require_same_inputs
from onnxq.evaluation.criteria import Metric
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.verdict import with_least_verdict, with_verdict
from onnxq.files import PathLike
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.load import ModelSource
from onnxq.options.recipe import Recipe
from onnxq.options.validation import require_choice
from onnxq.passes.boundary import Cut
from onnxq.passes.existing import existing_rows
from onnxq.passes.overflow import has_half, overflowing_tensors
from onnxq.passes.prepare import for_inspection, runnable
from onnxq.pipeline.judging import with_inputs
from onnxq.pipeline.settings import judging
from onnxq.report.html import comparison_page
from onnxq.results.comparison import VERDICTS, Comparison
from onnxq.results.details import ReportDetails
from onnxq.runtime.opening import open_samples
from onnxq.runtime.session import Runtime


def compare(
    fp32: ModelSource,
    quantized: ModelSource,
    data: Any,
    *,
    task: str | None = None,
    judge_output: str | Sequence[str] | None = None,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | PathLike | None = None,
    layers: bool = False,
    min_score: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    min_verdict: str | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
) -> ComparisonResult:
    """Run two models with the same inputs on `data`, and say how far the second is from the first.

    A gate that fails, or a verdict under `min_verdict`, raises nothing: see the result's `passed` and `failures`.
    """
    gates = Gates(min_sqnr, min_agreement, max_drop, min_metric, min_score)
    criteria = criteria_of(labels, output_mask, metric, task, judging(Recipe(), None, judge_output).judge_output)
    gates.require_inputs(labels is not None, metric is not None)
    require_choice("min_verdict", min_verdict or "doubtful", VERDICTS)
    runtime = Runtime.named(provider, op_library)
    cut, other = (
        Cut.of(open_model(fp32, "the FP32 model"), runtime),
        Cut.of(open_model(quantized, "the quantized model"), runtime),
    )
    first, second = runnable(cut.front), runnable(other.front)
    require_same_inputs(first, second)
    if layers:
        first, second = inline_local_functions(first), inline_local_functions(second)
    may_overflow = has_half(second)  # looking for that takes a second pass
    samples = open_samples(data, first, runtime, may_overflow, criteria.label_files)
    mask = output_mask or text_mask(first, data)
    criteria = replace(criteria, output_mask=mask, state=tuple(samples.state.values()), gates=gates)
    example = samples.peek(1)[0]
    result = compare_models(first, second, samples.batched(samples), runtime, criteria, layers)
    criteria.require_label_count(samples)
    if may_overflow:
        result = replace(result, overflows=list(overflowing_tensors(second, samples.batched(samples), runtime)))
    result = replace(
        with_inputs(result, first, [samples], example, runtime), left_over_samples=samples.profile.left_over
    )
    result = replace(
        result,
        notes=result.notes + cut.warnings,
        unjudged_ops=list(dict.fromkeys(cut.ops + other.ops)),
        unjudged_differs=not cut.has_rest_of(other),
    )
    return ComparisonResult.of(
        with_least_verdict(with_verdict(result, gates), min_verdict, gates),
        partial(_page, fp32, quantized),
        [*first.files, *second.files, *samples.files, *criteria.label_files],
    )


def _page(fp32: ModelSource, quantized: ModelSource, result: Comparison) -> str:
    model = open_model(quantized, "the quantized model")
    details = ReportDetails(existing_rows(for_inspection(model)), depth=result.layers)
    return comparison_page(
        next((path.name for path in paths_among(fp32)), "the FP32 model"), model.name, result, details
    )
