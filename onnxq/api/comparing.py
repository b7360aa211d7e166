"""`onnxq.compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of, open_model, paths_among
from onnxq.api.folders import is_folder, judging_flags, open_pair, refuse_for_two_models
from onnxq.api.results import ComparisonResult
from onnxq.errors import Error
from onnxq.evaluation.criteria import Metric
from onnxq.evaluation.gates import Gates
from onnxq.files import PathLike
from onnxq.graph.load import ModelSource
from onnxq.options.validation import require_choice
from onnxq.passes.existing import existing_rows
from onnxq.passes.prepare import for_inspection
from onnxq.pipeline.compare import run_compare
from onnxq.pipeline.folder_compare import compare_folders
from onnxq.report.html import comparison_page
from onnxq.results.comparison import VERDICTS, Comparison
from onnxq.results.details import ReportDetails
from onnxq.runtime.ort_backends import Runtime
from onnxq.speed import JUDGING_RUNTIMES
from onnxq.speed.builders import python_builder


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
    runtime: str = "onnxruntime",
    provider: str | None = None,
    op_library: OpLibraries = None,
) -> ComparisonResult:
    """Run two models or folders with the same inputs on `data`, and say how far the second is from the first.

    With the `runtime` "tensorrt", the second runs as an engine on this machine's GPU.
    A gate that fails, or a verdict under `min_verdict`, raises nothing: see the result's `passed` and `failures`.
    """
    gates = Gates(
        min_sqnr=min_sqnr, min_agreement=min_agreement, max_drop=max_drop, min_metric=min_metric, min_score=min_score
    )
    criteria = replace(criteria_of(labels, output_mask, metric, task, judge_output), gates=gates)
    gates.require_inputs(has_labels=labels is not None, has_metric=metric is not None)
    require_choice("min_verdict", min_verdict or "doubtful", VERDICTS)
    require_choice("runtime", runtime, JUDGING_RUNTIMES)
    if layers and runtime == "tensorrt":
        raise Error("--layers reads tensors inside the model, which an engine does not show. Drop it, or --runtime")
    builder = python_builder() if runtime == "tensorrt" else None
    exact_runtime = Runtime.named(provider, op_library)
    source, other = open_pair(fp32, quantized)
    if source is not None:
        data = source.data_of(data)
    if source is not None and other is not None and source.encoder is not None:
        others = {"--layers": layers, "--min-agreement": min_agreement, "--runtime tensorrt": builder}
        refuse_for_two_models(others | judging_flags(task, labels, metric, output_mask, judge_output))
        compared = compare_folders(source, other, data, exact_runtime, gates, min_verdict)
        return ComparisonResult.of(compared.comparison, partial(_page, fp32, quantized), compared.files)

    fp32_model = open_model(fp32, "the FP32 model") if source is None else source.main
    quantized_model = open_model(quantized, "the quantized model") if other is None else other.main
    compared = run_compare(
        fp32_model,
        quantized_model,
        data,
        exact_runtime,
        criteria,
        builder=builder,
        layers=layers,
        min_verdict=min_verdict,
    )
    return ComparisonResult.of(compared.comparison, partial(_page, fp32, quantized), compared.files)


def _page(fp32: ModelSource, quantized: ModelSource, result: Comparison) -> str:
    """The HTML report. It loads the quantized model again, so that a result holds no model."""
    if is_folder(quantized):
        _, folder = open_pair(fp32, quantized)
        models = [] if folder is None else folder.models
    else:
        models = [open_model(quantized, "the quantized model")]
    rows = [row for model in models for row in existing_rows(for_inspection(model))]
    names = _name(fp32, "the FP32 model"), _name(quantized, "the quantized model")
    return comparison_page(*names, result, ReportDetails(rows, depth=result.layers))


def _name(source: ModelSource, label: str) -> str:
    return next((path.name or path.resolve().name for path in paths_among(source)), label)
