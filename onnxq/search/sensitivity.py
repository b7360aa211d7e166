"""The error at a model's outputs when only one layer is quantized (Wu et al., arXiv 2004.09602).

What comes before a layer is the same for every later one, so it runs once. What comes after it is float, and runs in
sessions that all layers share. Only the section that holds the layer is built anew.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.disk_cache import DiskCache
from onnxq.errors import Error, quoted
from onnxq.evaluation.criteria import Outputs
from onnxq.evaluation.evaluator import Evaluator
from onnxq.evaluation.gates import without_task
from onnxq.graph.ir import Model
from onnxq.graph.sections import Sections
from onnxq.numerics.ranges import clipped_share
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate
from onnxq.passes.emit import emit
from onnxq.passes.layer_groups import LayerGroup, layer_groups
from onnxq.passes.solve import Solution
from onnxq.progress import bar
from onnxq.results.comparison import Comparison
from onnxq.results.sensitivity import LayerSensitivity, Sensitivity
from onnxq.runtime.executor import Executor
from onnxq.runtime.parallel import map_in_threads, plan_threads
from onnxq.runtime.session import Runtime
from onnxq.search.layer_errors import own_errors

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
    evaluator = evaluator if rank_by == "score" else evaluator.without_task()

    def share(names: Iterable[str]) -> float:
        return 100 * sum(workload.get(name, 0) for name in names) / (sum(workload.values()) or 1)

    groups, count = layer_groups(candidate), executor.task_count
    shared = (candidate.model, candidate.solution, candidate.settings, evaluator, rank_by == "agreement")
    portions = [dict(list(enumerate(groups))[start::count]) for start in range(min(count, len(groups)))]
    scores = {index: score for some in executor.map(_score_alone, shared, portions) for index, score in some.items()}
    layers = []
    for index, (group, errors) in enumerate(zip(groups, own_errors(candidate, groups, evaluator), strict=True)):
        first, result, names = group.layers[0], scores[index], group.names
        accuracy = None if result.accuracy is None else result.accuracy.quantized
        figures = (result.sqnr_db, result.agreement, accuracy, result.metric, *errors, _clipped(candidate, group))
        layers.append(
            LayerSensitivity(
                first.name, first.op, names, *figures, share(names), result.task.score if result.task else None
            )
        )
    layers.sort(key=lambda x: (x.sqnr_db if rank_by == "sqnr" else _rank(getattr(x, rank_by)), x.sqnr_db))
    quantized = [layer for layer in candidate.plan.layers if layer.is_quantized]
    formats = dict.fromkeys(layer.format for layer in quantized)
    shares = {name: share(layer.name for layer in quantized if layer.format == name) for name in formats}
    return Sensitivity(layers, rank_by, together.samples, evaluator.origin, together, shares.get("int8", 0), [], shares)


def _score_alone(shared: tuple[Any, ...], groups: dict[int, LayerGroup], runtime: Runtime) -> dict[int, Comparison]:
    model, solution, settings, evaluator, free_outputs = shared
    contender = evaluator.contender(model, free_outputs)
    runs = _Variants(contender.model, solution, settings, runtime).run(groups, contender.batches(evaluator.runs))
    return {index: evaluator.accumulate(contender.observed(outputs)).result() for index, outputs in runs}


def _rank(figure: float) -> float:
    return -math.inf if math.isnan(figure) else figure


class _Variants:
    def __init__(self, model: Model, solution: Solution, settings: Settings, runtime: Runtime) -> None:
        self._sections, self._solution, self._settings = Sections(model), solution, settings
        self._parallel_runs, self._runtime = plan_threads(model, runtime)

    def run(self, groups: dict[int, LayerGroup], batches: Iterable[Batch]) -> Iterator[tuple[int, Iterator[Outputs]]]:
        """Each group's key and the model's outputs with it quantized, which must be read before the next."""
        sections = self._sections
        floats = [_Stage(sections.model(index, index), self._runtime) for index in range(len(sections))]
        reaches = {key: self._reach(group) for key, group in groups.items()}
        front = DiskCache(batch.feed for batch in batches)
        with bar("ranking layers", "layers", total=len(groups)) as progress:
            for index in range(max((first for first, _ in reaches.values()), default=-1) + 1):
                if index:
                    alive = sections.alive_after(index - 1)
                    runs = self._through(floats[index - 1 : index], front)
                    front = DiskCache({name: values[name] for name in alive} for values in runs).filled()
                for key in (key for key, (first, _) in reaches.items() if first == index):
                    last = reaches[key][1]
                    variant, _ = emit(sections.model(index, last), groups[key].plan, self._solution, self._settings)
                    yield key, self._through([_Stage(variant, self._runtime), *floats[last + 1 :]], front)
                    progress.update()

    def _through(self, stages: Sequence["_Stage"], runs: Iterable[Outputs]) -> Iterator[Outputs]:
        return map_in_threads(partial(reduce, lambda values, stage: stage(values), stages), runs, self._parallel_runs)

    def _reach(self, group: LayerGroup) -> tuple[int, int]:
        names = [*group.names, *(site.node for sites in group.sites.values() for site in sites)]
        places = [self._sections.section_of[name] for name in names]
        return min(places), max(places)


class _Stage:
    def __init__(self, model: Model, runtime: Runtime) -> None:
        self._session, self._inputs = runtime.open(model), [tensor.name for tensor in model.graph.inputs]

    def __call__(self, values: Outputs) -> Outputs:
        return values | self._session.run({name: values[name] for name in self._inputs})


def _clipped(candidate: Candidate, group: LayerGroup) -> float | None:
    histograms, scales = candidate.statistics.histograms, candidate.solution.activations
    limits = {name: max(-float(scales[name].ends[0]), float(scales[name].ends[1])) for name in group.sites}
    shares = (clipped_share(histograms[name], limit) for name, limit in limits.items() if name in histograms)
    return max(shares, default=None)
