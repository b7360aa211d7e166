"""`onnxq.quantize`, and the two functions that look at what it would do: `plan` and `sensitivity`."""

from dataclasses import replace
from typing import Any

from onnxq.api.arguments import OpLibraries, criteria_of, paths_among, read_scales
from onnxq.api.results import Quantized, SensitivityResult
from onnxq.errors import Error
from onnxq.evaluation.criteria import Gates, Metric
from onnxq.files import PathLike
from onnxq.formats.statistics import SavedStatistics, read_stats
from onnxq.graph.load import ModelSource, load
from onnxq.pipeline.data_split import split_data
from onnxq.pipeline.jobs import describe_plan, quantize_model, rank_model
from onnxq.pipeline.preparation import prepare_verified
from onnxq.pipeline.settings import judging, settle_for_plan, settle_recipe
from onnxq.recipe import Recipe
from onnxq.results.summary import PlanResult
from onnxq.runtime.cluster import open_executor
from onnxq.runtime.session import Runtime
from onnxq.search.sensitivity import require_ranking


def quantize(
    model: ModelSource,
    data: Any = None,
    recipe: Recipe | None = None,
    *,
    stats: PathLike | SavedStatistics | None = None,
    scales: PathLike | dict[str, Any] | None = None,
    eval_data: Any = None,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> Quantized:
    """Quantize a model, given as a path or a ModelProto, which is left as it is.

    With a budget (`min_sqnr` and the next three), the least compute that meets it stays in float.
    """
    gates = Gates(min_sqnr, min_agreement, max_drop, min_metric)
    gates.require_inputs(labels is not None, metric is not None)
    if data is None and eval_data is None and (gates or labels is not None):
        raise Error("got no samples, expected some to judge on. Give --eval-data or --data")
    if stats is not None and scales is not None:
        raise Error("got both --stats and --scales, expected one: each decides the scales")
    source, table = load(model), None if scales is None else read_scales(scales)
    saved = None if stats is None else read_stats(stats)
    recipe, warnings = settle_recipe(source, recipe, data is not None, saved is not None, table)
    recipe = judging(recipe, output_mask, None)
    criteria, runtime = criteria_of(labels, recipe.output_mask, metric), Runtime.named(provider, op_library)
    with open_executor(runtime, scheduler) as executor:
        split = split_data(source, recipe, data, eval_data, criteria, executor, searching=bool(gates))
        outcome = quantize_model(prepare_verified(source, recipe, split.evaluator), split, gates, table or saved)
    outcome.summary.warnings[:0] = warnings
    return Quantized(outcome, [*source.files, *split.files, *paths_among(stats, scales)])


def plan(model: ModelSource, recipe: Recipe | None = None) -> PlanResult:
    """What would be INT8, what would not, and why. It needs no data."""
    recipe, warnings = settle_for_plan(recipe)
    return replace(describe_plan(load(model), recipe), warnings=warnings)


def sensitivity(
    model: ModelSource,
    data: Any,
    recipe: Recipe | None = None,
    *,
    rank_by: str | None = None,
    stats: PathLike | SavedStatistics | None = None,
    eval_data: Any = None,
    labels: Any = None,
    output_mask: str | None = None,
    metric: Metric | None = None,
    provider: str | None = None,
    op_library: OpLibraries = None,
    scheduler: str | None = None,
) -> SensitivityResult:
    """Rank the layers by the error at the model's outputs when only that one is quantized, most harmful first.

    `rank_by` is "sqnr", "agreement", "accuracy" or "metric". The default is "metric" if one is given, else "sqnr".
    """
    rank_by = rank_by or ("sqnr" if metric is None else "metric")
    require_ranking(rank_by, labels is not None, metric is not None)
    if data is None and eval_data is None:
        raise Error("got no samples, expected some to run the model on. Give --data")
    source, saved = load(model), None if stats is None else read_stats(stats)
    recipe, warnings = settle_recipe(source, recipe, data is not None, True, None)
    recipe = replace(judging(recipe, output_mask, None), remainder="fp32")
    criteria, runtime = criteria_of(labels, recipe.output_mask, metric), Runtime.named(provider, op_library)
    with open_executor(runtime, scheduler) as executor:
        split = split_data(source, recipe, data, eval_data, criteria, executor, searching=True)
        ranking, details = rank_model(prepare_verified(source, recipe, split.evaluator), split, saved, rank_by)
    return SensitivityResult.of(replace(ranking, warnings=warnings), source.name, details)
