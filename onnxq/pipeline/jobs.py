"""Quantizing, planning and ranking, each from the loaded model to its result."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from onnxq.data.profile import DataProfile
from onnxq.data.samples import FEW
from onnxq.evaluation.compare import with_layer_counts
from onnxq.evaluation.gates import Gates, without_task
from onnxq.evaluation.plain_session import plain_session_warnings
from onnxq.graph.ir import Model
from onnxq.graph.layers import as_layer
from onnxq.graph.linear import channel_counts
from onnxq.graph.rotation import KERNELS_PER_ROTATION
from onnxq.graph.save import file_size
from onnxq.options.recipe import Recipe
from onnxq.passes.boundary import Cut
from onnxq.passes.candidate import Candidate
from onnxq.passes.plan import require_quantized
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.prepare import prepare
from onnxq.passes.workload import unknown_ops
from onnxq.pipeline.all_tensors import with_every_activation
from onnxq.pipeline.calibration import Saved, calibrate_model, plan_model
from onnxq.pipeline.cpu_speed import measured_speed, stopwatches
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.details import report_details
from onnxq.pipeline.finishing import Finished, finish
from onnxq.pipeline.judging import concluded, confirming_for, is_small_job, scored
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.rebuilding import rebuilding_recipe
from onnxq.pipeline.remainder import Remainder, measure_remainder
from onnxq.pipeline.saved_scales import weight_drifts
from onnxq.results.details import ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import PlanResult, QuantizerSummary, Summary, Trial
from onnxq.search.budget import meet_budget
from onnxq.search.sensitivity import rank_layers
from onnxq.search.tuning import tune
from onnxq.storage.metadata import recorded_profile
from onnxq.storage.statistics import SavedStatistics
from onnxq.storage.table import PER_TOKEN, Rewrite, Table
from onnxq.targets import target_named


@dataclass(frozen=True)
class Outcome:
    """A quantized model, and all that goes with it."""

    finished: Finished
    summary: Summary
    budget_recipe: Recipe | None
    details: Callable[[], ReportDetails]


def quantize_model(
    prepared: PreparedModel, split: DataSplit, gates: Gates, saved: Saved, tunes: bool, unjudged_ops: Sequence[str] = ()
) -> Outcome:
    """Calibrate, finish and score a model. Layers stay float until the gates pass. With `tunes`, slow layers do too."""
    if gates.min_score is not None and split.first is not None and isinstance(split.first.task, str):
        raise without_task("--min-score", split.first.task)
    wider = confirming_for(gates, split) if gates else None
    candidate, trials, remainder = _calibrated(prepared, split, saved)
    recipe, evaluator, profile = prepared.recipe, split.evaluator, _profile(prepared.source, split, saved)

    def finished_model(variant: Candidate) -> Model:
        return finish(prepared, variant, profile, remainder).model

    if tunes:
        candidate = tune(candidate, finished_model, stopwatches(split))
    chosen, ranking = candidate, None
    if evaluator and gates and any(layer.is_quantized for layer in candidate.plan.layers):
        rank = partial(rank_layers, candidate, evaluator.only_sqnr(), prepared.multiply_adds, split.executor, "sqnr")
        chosen, ranking = meet_budget(candidate, rank, gates, finished_model, evaluator, wider)
    finished = finish(prepared, chosen, profile, remainder)
    is_timed = evaluator is not None and not target_named(recipe.target).is_tensorrt
    speed = measured_speed(finished.model, split, tunes, recipe.format) if is_timed else None
    comparison = None
    if evaluator is not None:
        comparison = scored(finished.model, split, wider, is_small_job(split, prepared.multiply_adds))
        comparison = concluded(replace(comparison, unjudged_ops=list(unjudged_ops)), split, gates)
    tried = [] if evaluator is None else list(islice(evaluator.batches(), FEW))
    model, layers = finished.model, prepared.summaries(chosen.plan, finished.model)
    dynamic = [tensor.name for tensor in model.graph.inputs if not tensor.is_static]
    summary = Summary(
        target=recipe.target,
        opset=model.opset,
        layers=layers,
        calibration_samples=chosen.statistics.samples,
        left_over_samples=profile.left_over,
        judged_on=evaluator.origin if evaluator else None,
        comparison=comparison and with_layer_counts(comparison, model),
        dynamic_shapes={name: ends for name, ends in profile.shapes.items() if name in dynamic},
        findings=finished.findings,
        trials=trials,
        rewrites=_rewrite_counts(finished.table.rewrites, prepared),
        drifts=weight_drifts(candidate) if isinstance(saved, Table) else [],
        missing_shards=saved.missing_shards if isinstance(saved, SavedStatistics) else [],
        warnings=plain_session_warnings(prepared.source, model, tried, split.executor.runtime),
        int8_embeddings=list(chosen.plan.embeddings),
        cut_texts=sum(samples.cut_texts for samples in split.sources),
        state={name: output for samples in split.sources for name, output in samples.state.items()},
        speed=speed,
        too_coarse_for_fp16=list(remainder.too_coarse),
        format=recipe.format,
        hardware=target_named(recipe.target).hardware_for(layer.format for layer in layers),
    )
    if recipe.all_tensors:
        finished = replace(finished, table=with_every_activation(prepared, split.calibration, finished.table, saved))
    details = partial(report_details, prepared, candidate, finished, split, ranking, summary)
    budget_recipe = rebuilding_recipe(prepared.model, chosen, split.sets_aside) if gates or tunes else None
    return Outcome(finished, summary, budget_recipe, details)


def completed(outcome: Outcome, cut: Cut, warnings: list[str]) -> Outcome:
    """The outcome for a cut's front as that for its source, with these further warnings."""
    finished, summary, later = outcome.finished, outcome.summary, cut.later_layers
    model, layers = cut.rejoined(finished.model), summary.layers + later
    reasons = {**(finished.table.float_layers or {}), **{x.name: x.float_reason or "" for x in later}}
    finished = replace(finished, model=model, table=replace(finished.table, float_layers=reasons))
    uncounted = [x.op for x in layers if x.multiply_adds is None] + [node.op for node in unknown_ops(model)]
    summary = replace(
        summary,
        layers=layers,
        warnings=warnings + cut.warnings + summary.warnings,
        uncounted=dict(Counter(uncounted)) if summary.int8_share is not None else {},
        size=file_size(model),
        source_size=sum(path.stat().st_size for path in cut.source.files) or file_size(cut.source),
    )
    return replace(outcome, finished=finished, summary=summary)


def rank_model(
    prepared: PreparedModel, split: DataSplit, saved: Saved, rank_by: str, unjudged_ops: Sequence[str] = ()
) -> tuple[Sensitivity, Callable[[], ReportDetails]]:
    """Calibrate a model and rank its layers. The function that comes with it measures what a report adds."""
    if rank_by == "score" and split.first is not None and isinstance(split.first.task, str):
        raise without_task("--rank-by score", split.first.task)
    candidate, _, remainder = _calibrated(prepared, split, saved)
    assert split.evaluator is not None
    ranking = rank_layers(candidate, split.evaluator, prepared.multiply_adds, split.executor, rank_by)
    model = finish(prepared, candidate, _profile(prepared.source, split, saved), remainder).model
    together = scored(model, split, None, is_small_job(split, prepared.multiply_adds))
    ranking = replace(ranking, together=concluded(replace(together, unjudged_ops=list(unjudged_ops)), split, Gates()))
    return ranking, partial(report_details, prepared, candidate, None, split, ranking)


def describe_plan(source: Model, recipe: Recipe) -> PlanResult:
    """The layers and quantizers that the recipe would give."""
    model = prepare(source, recipe)
    plan = plan_model(model, recipe).keeping_float(user_choices(model, recipe).reverted).plan
    quantizers = []
    for group in plan.groups:
        method = "amax" if group.amax else group.method
        for name in group.tensors:
            readers = list(dict.fromkeys(site.node for site in plan.sites[name]))
            others = [other for other in group.tensors if other != name]
            quantizers.append(QuantizerSummary(name, readers, others, method, group.spec.format.bits, group.amax))
    layers = PreparedModel(source, model, recipe).summaries(plan)
    hardware = target_named(recipe.target).hardware_for(layer.format for layer in layers)
    return PlanResult(recipe.target, layers, quantizers, format=recipe.format, hardware=hardware)


def _calibrated(prepared: PreparedModel, split: DataSplit, saved: Saved) -> tuple[Candidate, list[Trial], Remainder]:
    """The candidate with its scales, refinement's trials, and what stays FP32 in its remainder."""
    candidate, trials = calibrate_model(prepared, split, saved)
    remainder = measure_remainder(candidate, trials, split, is_small_job(split, prepared.multiply_adds))
    # Only now, so that a budget's recipe gets the remainder that its search had.
    candidate = candidate.keeping_float(user_choices(prepared.model, prepared.recipe).reverted)
    require_quantized(candidate.plan, prepared.recipe, prepared.model.label)
    return candidate, trials, remainder


def _profile(source: Model, split: DataSplit, saved: Saved) -> DataProfile:
    """The input shapes that were seen: by the saved statistics, else by calibration, else when the source was made."""
    profile = split.calibration.samples.profile if split.calibration else recorded_profile(source)
    if isinstance(saved, SavedStatistics):
        return replace(DataProfile.between(saved.shapes, profile.integers), left_over=profile.left_over)
    return profile


def _rewrite_counts(rewrites: Sequence[Rewrite], prepared: PreparedModel) -> dict[str, int]:
    added = [rewrite for rewrite in rewrites if not rewrite.folded]
    rotations = [(x.consumers[0], x.block) for x in rewrites if x.block]
    nodes = prepared.model.nodes_by_name() if rotations else {}
    # A layer has one multiply-add for each input value and output channel, and its rotation `block` for each value.
    values = {x: prepared.multiply_adds.get(x, 0) / channel_counts(as_layer(nodes[x]))[1] for x, _ in rotations}
    return {
        "folded": len(rewrites) - len(added),
        "added_mul": sum(x.factors is not None for x in added),
        "added_add": sum(x.shifts is not None for x in added),
        "per_token_layers": sum(len(x.consumers) for x in rewrites if x.kind == PER_TOKEN),
        "rotations": len(rotations),
        "rotation_multiply_adds": round(sum(values[name] * block for name, block in rotations)),
        "rotation_kernels": KERNELS_PER_ROTATION * len(rotations),
    }
