"""Ranking layers by the error at a model's outputs when only one is quantized (Wu et al., arXiv 2004.09602)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxq.errors import Error, quoted
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.gates import without_task
from onnxq.graph.ir import Model
from onnxq.numerics.ranges import clipped_share
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup, layer_groups
from onnxq.passes.solve import Solution
from onnxq.results.comparison import Comparison
from onnxq.results.sensitivity import LayerSensitivity, Sensitivity
from onnxq.runtime.executor import Executor
from onnxq.runtime.ort_backends import Runtime
from onnxq.search.layer_errors import own_errors
from onnxq.search.single_layer_runs import SingleLayerRuns

RANKINGS = ("sqnr", "score", "agreement", "accuracy", "metric")


def require_ranking(rank_by: str, has_labels: bool, has_metric: bool) -> None:
    """Refuse a ranking that is unknown, or that lacks its labels or its metric."""
    if rank_by not in RANKINGS:
        raise Error(f"rank_by: got {rank_by!r}, expected one of {quoted(RANKINGS)}")
    if rank_by == "accuracy" and not has_labels:
        raise Error("--rank-by accuracy needs labels. Give --labels")
    if rank_by == "metric" and not has_metric:
        raise Error("ranking by a metric needs a function to measure with. Give --metric, or metric= in Python")


def rank_layers(
    candidate: Candidate, evaluator: Evaluator, workload: Mapping[str, float], executor: Executor, rank_by: str
) -> Sensitivity:
    """Each group of layers with the error that it causes alone, most harmful first. `workload` is multiply-adds."""
    together = evaluator.score(candidate.emit()[0])
    if rank_by == "agreement" and together.agreement is None:
        raise Error("--rank-by agreement needs an output whose last axis is over 1, and there is none. Rank by sqnr")
    if rank_by == "score" and together.task is None:
        raise without_task("--rank-by score", together.raw_because)
    if rank_by != "score":
        evaluator = evaluator.without_task()

    groups = layer_groups(candidate)
    job = _Job(candidate.model, candidate.solution, candidate.settings, evaluator, free_outputs=rank_by == "agreement")
    results = _score_each(job, groups, executor)
    errors = own_errors(candidate, groups, evaluator)
    layers = []
    for group, result, own in zip(groups, results, errors, strict=True):
        layers.append(
            LayerSensitivity(
                name=group.layers[0].name,
                op=group.layers[0].op,
                members=group.names,
                sqnr_db=result.sqnr_db,
                agreement=result.agreement,
                accuracy=None if result.accuracy is None else result.accuracy.quantized,
                metric=result.metric,
                own_sqnr_db=own.both_db,
                weight_sqnr_db=own.weight_db,
                activation_sqnr_db=own.input_db,
                clipped_percent=_clipped_percent(candidate, group),
                multiply_add_percent=_percent(group.names, workload),
                score=result.task.score if result.task else None,
            )
        )
    layers.sort(key=lambda layer: (_ranked_figure(layer, rank_by), layer.sqnr_db))

    shares = _percent_by_format(candidate, workload)
    return Sensitivity(
        layers=layers,
        rank_by=rank_by,
        samples=together.samples,
        judged_on=evaluator.origin,
        together=together,
        int8_share=shares.get("int8", 0),
        shares=shares,
    )


@dataclass(frozen=True)
class _Job:
    """What every worker needs to score its share of the groups."""

    model: Model
    solution: Solution
    settings: Settings
    evaluator: Evaluator
    free_outputs: bool
    """See `Evaluator.contender`."""


def _score_each(job: _Job, groups: Sequence[LayerGroup], executor: Executor) -> list[Comparison]:
    """Each group's result when it alone is quantized. The groups are dealt out to the executor's tasks in turn."""
    task_count = executor.task_count
    portions = [
        {index: groups[index] for index in range(start, len(groups), task_count)}
        for start in range(min(task_count, len(groups)))
    ]
    results: dict[int, Comparison] = {}
    for portion_results in executor.map(_score_portion, job, portions):
        results |= portion_results
    return [results[index] for index in range(len(groups))]


def _score_portion(job: _Job, groups: dict[int, LayerGroup], runtime: Runtime) -> dict[int, Comparison]:
    evaluator = job.evaluator
    contender = evaluator.contender(job.model, job.free_outputs)
    variants = SingleLayerRuns(contender.model, job.solution, job.settings, runtime)
    runs = variants.run(groups, contender.batches(evaluator.runs))
    return {index: evaluator.accumulate(contender.observed(outputs)).result() for index, outputs in runs}


def _ranked_figure(layer: LayerSensitivity, rank_by: str) -> float:
    """The lower it is, the more harmful the layer. A figure that is not a number counts as the worst."""
    if rank_by == "sqnr":
        return layer.sqnr_db
    figure = getattr(layer, rank_by)
    return -math.inf if math.isnan(figure) else figure


def _percent(names: Iterable[str], workload: Mapping[str, float]) -> float:
    """These layers' percentage of the multiply-adds."""
    total = sum(workload.values()) or 1
    return 100 * sum(workload.get(name, 0) for name in names) / total


def _percent_by_format(candidate: Candidate, workload: Mapping[str, float]) -> dict[str, float]:
    names_by_format: dict[str, list[str]] = {}
    for layer in candidate.plan.layers:
        if layer.is_quantized:
            names_by_format.setdefault(layer.format, []).append(layer.name)
    return {layer_format: _percent(names, workload) for layer_format, names in names_by_format.items()}


def _clipped_percent(candidate: Candidate, group: LayerGroup) -> float | None:
    """How much of the group's most clipped input lies outside its range, or None if no input was measured."""
    histograms = candidate.statistics.histograms
    clipped = []
    for name in group.sites:
        if name in histograms:
            low, high = candidate.solution.activations[name].ends
            clipped.append(clipped_share(histograms[name], max(-float(low), float(high))))
    return max(clipped, default=None)
