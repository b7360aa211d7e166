"""Measuring what only the HTML report shows. That takes runs of its own, so it is done on request."""

from itertools import islice

import numpy as np

from onnxq.evaluation.compare import compare_models
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.functions import inline_local_functions
from onnxq.numerics.ranges import clipped_share
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import layer_groups
from onnxq.passes.prepare import runnable
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.finishing import Finished
from onnxq.pipeline.preparation import PreparedModel
from onnxq.results.details import MOST_RANKED_UNASKED, CurvePoint, Distribution, ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import Summary, format_shares
from onnxq.runtime.executor import Executor
from onnxq.search.sensitivity import rank_layers

_DEPTH_RUNS = 8
_BARS = 48


def report_details(
    prepared: PreparedModel,
    candidate: Candidate,
    end: Finished | None,
    split: DataSplit,
    ranking: Sensitivity | None,
    summary: Summary | None = None,
) -> ReportDetails:
    """The charts and tables of a report. `candidate` is from before any budget, and `end` is the result."""
    model, rows = candidate.emit() if end is None else (end.model, end.table.rows)
    if (evaluator := split.evaluator) is None:
        return ReportDetails(rows, _distributions(candidate))
    fp32, quantized = (inline_local_functions(one.copy()) for one in (runnable(prepared.source), model))
    batches, runtime = islice(evaluator.batches(), _DEPTH_RUNS), evaluator.runtime
    depth = compare_models(fp32, quantized, batches, runtime, evaluator.criteria.only_mask(), layers=True).layers
    if ranking is None and 0 < len(layer_groups(candidate)) <= MOST_RANKED_UNASKED:
        ranking = rank_layers(candidate, evaluator.only_sqnr(), prepared.multiply_adds, Executor(runtime), "sqnr")
    curve = [] if ranking is None else _curve(prepared, candidate, evaluator.only_sqnr(), ranking, summary)
    return ReportDetails(rows, _distributions(candidate), depth, ranking, curve)


def _curve(
    prepared: PreparedModel, candidate: Candidate, evaluator: Evaluator, ranking: Sensitivity, summary: Summary | None
) -> list[CurvePoint]:
    """More and more layers in float. Those that a budget chose go first, so that the curve meets its result."""
    in_float = {layer.name for layer in summary.layers if layer.float_reason} if summary else set()
    groups = sorted(ranking.layers, key=lambda group: group.name not in in_float)
    count, chosen, points = len(groups), sum(group.name in in_float for group in groups), []
    for reverted in sorted({0, chosen, *np.geomspace(1, max(count - 1, 1), 7).round().astype(int).tolist()} - {count}):
        variant = candidate.keeping_float({x: "ranked" for group in groups[:reverted] for x in group.members})
        result = summary.comparison if summary and reverted == chosen else None
        comparison = result or (evaluator.score(variant.emit()[0]) if reverted else ranking.together)
        shares = format_shares(prepared.summaries(variant.plan))
        points.append(
            CurvePoint(
                reverted, sum(share for name, share in shares.items() if name != "fp16"), comparison, result is not None
            )
        )
    return points


def _distributions(candidate: Candidate) -> dict[tuple[str, str], Distribution]:
    tensors, found = candidate.model.tensors(), {}
    for name, sites in candidate.plan.sites.items():
        histogram = candidate.statistics.histograms.get(name)
        if histogram is not None and histogram.amax:
            scale = candidate.solution.activations[name]
            limit = float(scale.step * max(scale.format.high - scale.zero_point, scale.zero_point))
            reach = max(limit, histogram.amax)
            counts = np.ceil(np.diff(histogram.count_below(np.linspace(0, reach, _BARS + 1)))).astype(int).tolist()
            key = (tensors[name].origin or name, sites[0].node)
            found[key] = Distribution(counts, reach, histogram.amax, limit, clipped_share(histogram, limit))
    return found
