"""Measuring what only the HTML report shows. That takes runs of its own, so it is done on request."""

from itertools import islice

import numpy as np

from onnxq.evaluation.compare import compare_models
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.ranges import clipped_share
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import layer_groups
from onnxq.passes.prepare import runnable
from onnxq.pipeline.finishing import Finished
from onnxq.pipeline.judging import Judges
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.summary import layer_summaries
from onnxq.results.comparison import LayerError
from onnxq.results.details import MOST_RANKED_UNASKED, CurvePoint, Distribution, ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import Summary, format_shares
from onnxq.runtime.executor import Executor
from onnxq.search.sensitivity import rank_layers

_DEPTH_RUNS = 8
_CURVE_POINTS = 7
_BARS = 48


def report_details(
    prepared: PreparedModel,
    candidate: Candidate,
    finished: Finished | None,
    judges: Judges | None,
    ranking: Sensitivity | None,
    summary: Summary | None = None,
) -> ReportDetails:
    """The charts and tables of a report. `candidate` is from before any budget, and `finished` is the result."""
    model, rows = candidate.emit() if finished is None else (finished.model, finished.table.rows)
    distributions = _distributions(candidate)
    if judges is None:
        return ReportDetails(rows, distributions)
    depth = _errors_by_depth(prepared.source, model, judges.evaluator)
    evaluator = judges.evaluator.only_sqnr()
    if ranking is None and 0 < len(layer_groups(candidate)) <= MOST_RANKED_UNASKED:
        ranking = rank_layers(candidate, evaluator, prepared.multiply_adds, Executor(evaluator.runtime), "sqnr")
    curve = [] if ranking is None else _curve(prepared, candidate, evaluator, ranking, summary)
    return ReportDetails(rows, distributions, depth, ranking, curve)


def _errors_by_depth(source: Model, quantized: Model, evaluator: Evaluator) -> list[LayerError]:
    fp32 = inline_local_functions(runnable(source).copy())
    quantized = inline_local_functions(quantized.copy())
    batches = islice(evaluator.batches(), _DEPTH_RUNS)
    criteria = evaluator.criteria.only_mask()
    return compare_models(fp32, quantized, batches, evaluator.runtime, criteria, layers=True).layers


def _curve(
    prepared: PreparedModel, candidate: Candidate, evaluator: Evaluator, ranking: Sensitivity, summary: Summary | None
) -> list[CurvePoint]:
    """Accuracy with more and more layers in float. A budget's go first, so that the curve meets its result."""
    in_float = {layer.name for layer in summary.layers if layer.float_reason} if summary else set()
    groups = sorted(ranking.layers, key=lambda group: group.name not in in_float)
    count_in_result = sum(group.name in in_float for group in groups)
    spaced = np.geomspace(1, max(len(groups) - 1, 1), _CURVE_POINTS).round().astype(int).tolist()
    points = []
    for count in sorted({0, count_in_result, *spaced} - {len(groups)}):
        variant = candidate.keeping_float({name: "ranked" for group in groups[:count] for name in group.members})
        comparison = summary.comparison if summary and count == count_in_result else None
        is_result = comparison is not None
        if comparison is None:
            comparison = evaluator.score(variant.emit()[0]) if count else ranking.together
        shares = format_shares(layer_summaries(variant.plan, prepared.multiply_adds))
        quantized_share = sum(share for name, share in shares.items() if name != "fp16")
        points.append(CurvePoint(count, quantized_share, comparison, is_result))
    return points


def _distributions(candidate: Candidate) -> dict[tuple[str, str], Distribution]:
    """By the source's name for an activation, and its first reader."""
    tensors = candidate.model.tensors()
    found = {}
    for name, sites in candidate.plan.sites.items():
        histogram = candidate.statistics.histograms.get(name)
        if histogram is not None and histogram.amax:
            key = (tensors[name].origin or name, sites[0].node)
            found[key] = _distribution(histogram, candidate.solution.activations[name])
    return found


def _distribution(histogram: Histogram, scale: Scale) -> Distribution:
    limit = float(scale.step * max(scale.format.high - scale.zero_point, scale.zero_point))
    reach = max(limit, histogram.amax)
    edges = np.linspace(0, reach, _BARS + 1)
    counts = np.ceil(np.diff(histogram.count_below(edges))).astype(int).tolist()
    return Distribution(counts, reach, histogram.amax, limit, clipped_share(histogram, limit))
