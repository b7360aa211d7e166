"""`onnxq.compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of
from onnxq.evaluation.compare import compare_models, require_same_inputs
from onnxq.evaluation.criteria import Gates, Metric
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.load import ModelSource, load
from onnxq.passes.existing import existing_rows
from onnxq.passes.prepare import for_inspection, runnable
from onnxq.pipeline.data_split import open_samples
from onnxq.report.html import comparison_page
from onnxq.results.comparison import Comparison
from onnxq.results.details import ReportDetails
from onnxq.runtime.session import Runtime


def compare(
    fp32: ModelSource,
    quantized: ModelSource,
    data: Any,
    *,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | None = None,
    layers: bool = False,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
) -> Comparison:
    """Run two models with the same inputs on `data`, and say how far the second is from the first.

    A gate that fails raises nothing: see the result's `passed` and `failures`.
    """
    gates, criteria = Gates(min_sqnr, min_agreement, max_drop, min_metric), criteria_of(labels, output_mask, metric)
    gates.require_inputs(labels is not None, metric is not None)
    runtime = Runtime.named(provider, op_library)
    first, second = runnable(load(fp32, "the FP32 model")), runnable(load(quantized, "the quantized model"))
    require_same_inputs(first, second)
    if layers:
        first, second = inline_local_functions(first), inline_local_functions(second)
    samples = open_samples(data, first, runtime, False, criteria.label_files)
    result = compare_models(first, second, samples.batched(samples), runtime, criteria, layers)
    criteria.require_label_count(samples)
    return replace(result, left_over_samples=samples.profile.left_over, failures=gates.failures(result))


def comparison_html(fp32: Path, quantized: Path, result: Comparison) -> str:
    """The report of a comparison of two files."""
    details = ReportDetails(existing_rows(for_inspection(load(quantized))), depth=result.layers)
    return comparison_page(fp32.name, quantized.name, result, details)
