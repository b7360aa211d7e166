"""`onnxq.quantize`, and the two functions that look at what it would do: `plan` and `sensitivity`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of, open_model, paths_among, read_scales
from onnxq.api.results import Quantized, SensitivityResult
from onnxq.data.text import text_mask
from onnxq.errors import Error, quoted
from onnxq.evaluation.criteria import Metric
from onnxq.evaluation.gates import Gates
from onnxq.evaluation.verdict import with_least_verdict
from onnxq.files import PathLike
from onnxq.graph.load import ModelSource
from onnxq.options.recipe import Recipe, checked_recipe
from onnxq.options.validation import require_choice
from onnxq.passes.boundary import Cut
from onnxq.pipeline.data_split import split_data
from onnxq.pipeline.jobs import completed, describe_plan, quantize_model, rank_model
from onnxq.pipeline.preparation import prepare_verified
from onnxq.pipeline.settings import judging, settle_for_plan, settle_for_ranking, settle_recipe, under_budget
from onnxq.report.html import sensitivity_page
from onnxq.results.comparison import VERDICTS
from onnxq.results.summary import PlanResult
from onnxq.runtime.cluster import open_executor
from onnxq.runtime.session import Runtime
from onnxq.runtime.support import unsupported_ops
from onnxq.search.sensitivity import require_ranking
from onnxq.storage.statistics import SavedStatistics, read_stats
from onnxq.targets import target_named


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
    tune: bool = False,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> Quantized:
    """Quantize a model, given as a path or a ModelProto, which is left as it is.

    With a budget (`min_score` and the next four), the least compute that meets it stays in float. With `tune`, so
    does what measures slower when quantized on this machine. A verdict under `min_verdict` raises nothing: see the
    result's `passed`.
    """
    gates = Gates(min_sqnr, min_agreement, max_drop, min_metric, min_score)
    gates.require_inputs(labels is not None, metric is not None)
    require_choice("min_verdict", min_verdict or "doubtful", VERDICTS)
    is_judged = gates or labels is not None or metric or task not in (None, "auto", "raw")
    if data is None and eval_data is None and (is_judged or tune or min_verdict not in (None, "bad")):
        raise Error("got no samples, expected some to judge on. Give --eval-data or --data")
    if stats is not None and scales is not None:
        raise Error("got both --stats and --scales, expected one: each decides the scales")
    source, table = open_model(model), None if scales is None else read_scales(scales)
    saved, runtime = None if stats is None else read_stats(stats), Runtime.named(provider, op_library)
    is_run = data is not None or eval_data is not None or (saved is not None and not saved.is_of(source))
    cut = Cut.of(source, runtime) if is_run else Cut(source, source)
    source, (recipe, unreached) = cut.front, cut.recipe_for_front(checked_recipe(recipe))
    settled, warnings = settle_recipe(source, recipe, data is not None, saved is not None, table)
    output_mask = output_mask or settled.output_mask or text_mask(source, data, eval_data)
    recipe = judging(under_budget(settled, recipe) if gates else settled, output_mask, judge_output)
    if tune and target_named(recipe.target).is_tensorrt:
        raise Error(
            f"--tune times onnxruntime's CPU provider, and the target is {recipe.target}. Add --target onnxruntime, or "
            "time the engines with `onnxq bench --runtime trtexec`"
        )
    criteria = replace(criteria_of(labels, recipe.output_mask, metric, task, recipe.judge_output), gates=gates)
    if data is None and eval_data is None and (recipe.output_mask or recipe.judge_output) and table is None:
        warnings.append("--output-mask and --judge-output do nothing, as there are no samples to judge on")
    with open_executor(runtime, scheduler) as executor:
        split = split_data(source, recipe, data, eval_data, criteria, executor, searching=bool(gates))
        prepared = prepare_verified(source, recipe, split.first)
        outcome = quantize_model(prepared, split, gates, table or saved, tune, cut.ops)
    if outcome.summary.comparison is not None:
        comparison = with_least_verdict(outcome.summary.comparison, min_verdict, gates)
        outcome = replace(outcome, summary=replace(outcome.summary, comparison=comparison))
    return Quantized(
        completed(outcome, cut, unreached + warnings), [*source.files, *split.files, *paths_among(stats, scales)]
    )


def plan(model: ModelSource, recipe: Recipe | None = None) -> PlanResult:
    """What would be quantized, what would not, and why. It needs no data."""
    source = open_model(model)
    recipe, warnings = settle_for_plan(recipe, source)
    if ops := unsupported_ops(source, Runtime()):
        warnings.append(
            f"with samples and no --op-library, the layers after {quoted(ops)} stay float: it cannot be run"
        )
    return replace(describe_plan(source, recipe), warnings=warnings)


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
    runtime, saved = Runtime.named(provider, op_library), None if stats is None else read_stats(stats)
    cut = Cut.of(open_model(model), runtime)
    source, (recipe, unreached) = cut.front, cut.recipe_for_front(checked_recipe(recipe))
    recipe, warnings = settle_for_ranking(source, recipe, data is not None, saved is not None)
    recipe = judging(recipe, output_mask or recipe.output_mask or text_mask(source, data, eval_data), judge_output)
    criteria = criteria_of(labels, recipe.output_mask, metric, task, recipe.judge_output)
    with open_executor(runtime, scheduler) as executor:
        split = split_data(source, recipe, data, eval_data, criteria, executor, searching=True)
        ranking, details = rank_model(prepare_verified(source, recipe, split.first), split, saved, rank_by, cut.ops)
    return SensitivityResult.of(
        replace(ranking, warnings=unreached + warnings + cut.warnings),
        lambda result: sensitivity_page(source.name, result, details()),
        [*source.files, *split.files, *paths_among(stats)],
    )
