"""Scales for every activation of the source model, also for those that get no quantizer."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from onnxq.analysis.bench import Bench
from onnxq.errors import Error
from onnxq.formats.statistics import Stats
from onnxq.formats.table import Table, TableRow
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model
from onnxq.graph.shapes import infer_shapes
from onnxq.numerics.histogram import Histogram
from onnxq.passes.collect import collect, every_activation
from onnxq.passes.plan.selection import Settings
from onnxq.passes.prepare import runnable
from onnxq.passes.solve import group_scale


def with_every_activation(bench: Bench, table: Table, given: Table | None, stats: Stats | None) -> Table:
    """Rows for the tensors with no quantizer too, as implicit quantization and DLA need."""
    listed = {row.name for row in table.rows if row.kind == "activation"}
    carried = [row for row in (given.rows if given else ()) if row.kind == "activation" and row.name not in listed]
    listed |= {row.name for row in carried}
    source, wanted = _source_activations(bench, listed)
    histograms: dict[str, Histogram] = {}
    if wanted and bench.recipe.method != "global":
        if stats is not None and stats._statistics.histograms.keys() >= set(wanted):
            histograms = stats._statistics.histograms
        elif bench.samples is None:
            raise Error("--all-tensors needs samples. Give --data, or statistics from `onnxq calibrate --all-tensors`")
        else:
            histograms = _histograms(bench, source, wanted)
    reached = [name for name in wanted if not histograms or histograms[name].total]
    scales = {name: group_scale([name], histograms, Settings(), bench.recipe) for name in reached}
    rows = [TableRow.of(name, "activation", scale) for name, scale in scales.items()]
    return replace(table, rows=[*table.rows, *(replace(row, consumers=[]) for row in carried), *rows])


def source_histograms(bench: Bench, known: Container[str]) -> dict[str, Histogram]:
    return _histograms(bench, *_source_activations(bench, known))


def _source_activations(bench: Bench, known: Container[str]) -> tuple[Model, list[str]]:
    """The source's own tensors, of which preparation folds some away."""
    source = inline_local_functions(runnable(bench.source).copy())
    infer_shapes(source)
    return source, [name for name in every_activation(source) if name not in known]


def _histograms(bench: Bench, source: Model, names: list[str]) -> dict[str, Histogram]:
    return bench.gather(partial(collect, source, dict.fromkeys(names, ()), False)).histograms if names else {}
