"""`onnxq.quantize`, and the two functions that look at what it would do: `plan` and `sensitivity`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of, open_model, paths_among, read_scales, recipe_of
from onnxq.api.folders import QuantizedFolder, judging_flags, open_folder, refuse_for_two_models
from onnxq.api.results import Quantized, SensitivityResult
from onnxq.data.dims import GivenDims
from onnxq.data.options import Data
from onnxq.errors import Error
from onnxq.evaluation.criteria import Metric
from onnxq.evaluation.gates import Gates
from onnxq.files import PathLike
from onnxq.graph.load import ModelSource
from onnxq.options.recipe import Recipe
from onnxq.options.validation import require_choice
from onnxq.pipeline import quantize as quantize_job
from onnxq.pipeline import sensitivity as sensitivity_job
from onnxq.pipeline.folder_quantize import quantize_folder
from onnxq.pipeline.plan import describe_plan
from onnxq.pipeline.request import Request
from onnxq.report.html import sensitivity_page
from onnxq.results.comparison import VERDICTS
from onnxq.results.summary import PlanResult
from onnxq.runtime.cluster import open_executor
from onnxq.runtime.ort_backends import Runtime
from onnxq.search.sensitivity import require_ranking
from onnxq.speed import JUDGING_RUNTIMES
from onnxq.speed.builders import python_builder
from onnxq.storage.statistics import SavedStatistics, read_stats


def quantize(
    model: ModelSource,
    data: Any = None,
    recipe: Recipe | None = None,
    *,
    stats: PathLike | SavedStatistics | None = None,
    scales: PathLike | dict[str, Any] | None = None,
    eval_data: Any = None,
    task: str | None = None,
    judge_output: str | Sequence[str] | None = None,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | PathLike | None = None,
    min_score: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    min_verdict: str | None = None,
    dim: GivenDims = None,
    tune: bool = False,
    runtime: str | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> Quantized:
    """Quantize a model, given as a file, a folder or a ModelProto, which is left as it is.

    With a budget (`min_score` and the next four), the least compute that meets it stays in float. With `tune`, so
    does what measures slower when quantized on this machine, in `runtime`. `dim` gives ranges to build for, as
    `Data`'s does. A verdict under `min_verdict` raises nothing: see the result's `passed`.
    """
    gates = Gates(min_sqnr, min_agreement, max_drop, min_metric, min_score)
    gates.require_inputs(labels is not None, metric is not None)
    require_choice("min_verdict", min_verdict or "doubtful", VERDICTS)
    is_judged = gates or labels is not None or metric or task not in (None, "auto", "raw")
    if data is None and eval_data is None and (is_judged or tune or min_verdict not in (None, "bad")):
        raise Error("got no samples, expected some to judge on. Give --eval-data or --data")
    if stats is not None and scales is not None:
        raise Error("got both --stats and --scales, expected one: each decides the scales")
    require_choice("runtime", runtime or "onnxruntime", JUDGING_RUNTIMES)
    if runtime is not None and not tune:
        raise Error(f"--runtime {runtime} names what --tune times. Add --tune, or judge with `onnxq compare --runtime`")
    builder = python_builder() if runtime == "tensorrt" else None
    recipe = recipe_of(recipe, output_mask, judge_output)
    folder = open_folder(model)
    if folder is not None and folder.encoder is not None:
        saved = {"--stats": stats, "--scales": scales, "--tune": tune, "--scheduler": scheduler}
        budgets = {"--min-score": min_score, "--min-agreement": min_agreement}
        judging = judging_flags(task, labels, metric, recipe.output_mask, recipe.judge_output)
        refuse_for_two_models(saved | budgets | judging)

    request = Request(
        model=open_model(model) if folder is None else folder.main,
        recipe=recipe,
        data=_with_dim(data, dim),
        eval_data=_with_dim(eval_data, dim),
        dim=dim,
        builder=builder,
        table=None if scales is None else read_scales(scales),
        stats=None if stats is None else read_stats(stats),
        criteria=replace(criteria_of(labels, None, metric, task, None), gates=gates),
        min_verdict=min_verdict,
        tune=tune,
    )
    with open_executor(Runtime.named(provider, op_library), scheduler) as executor:
        request = replace(request, executor=executor)
        if folder is not None:
            written = quantize_folder(folder, request)
            return QuantizedFolder(written, folder.layout, [*written.main.files_read, *paths_among(stats, scales)])
        outcome = quantize_job.quantize(request)
    return Quantized(outcome, [*outcome.files_read, *paths_among(stats, scales)])


def _with_dim(data: Any, dim: GivenDims) -> Any:
    if data is None or not dim:
        return data
    return replace(data, dim=dim) if isinstance(data, Data) else Data(data, dim=dim)


def plan(model: ModelSource, recipe: Recipe | None = None) -> PlanResult:
    """What would be quantized, what would not, and why. It needs no data."""
    return describe_plan(open_model(model), recipe_of(recipe))


def sensitivity(
    model: ModelSource,
    data: Any,
    recipe: Recipe | None = None,
    *,
    rank_by: str | None = None,
    stats: PathLike | SavedStatistics | None = None,
    eval_data: Any = None,
    task: str | None = None,
    judge_output: str | Sequence[str] | None = None,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | PathLike | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> SensitivityResult:
    """Rank the layers by the error at the model's outputs when only that one is quantized, most harmful first.

    `rank_by` is "sqnr", "score", "agreement", "accuracy" or "metric". It defaults to a metric that is given, else SQNR.
    """
    rank_by = rank_by or ("sqnr" if metric is None else "metric")
    require_ranking(rank_by, labels is not None, metric is not None)
    if data is None and eval_data is None:
        raise Error("got no samples, expected some to run the model on. Give --data")
    request = Request(
        model=open_model(model),
        recipe=recipe_of(recipe, output_mask, judge_output),
        data=data,
        eval_data=eval_data,
        stats=None if stats is None else read_stats(stats),
        criteria=criteria_of(labels, None, metric, task, None),
    )
    with open_executor(Runtime.named(provider, op_library), scheduler) as executor:
        ranking = sensitivity_job.sensitivity(replace(request, executor=executor), rank_by)
    return SensitivityResult.of(
        ranking.result,
        lambda result: sensitivity_page(request.model.name, result, ranking.details()),
        [*ranking.files_read, *paths_among(stats)],
    )
