"""Scales for every activation of the source model, also for those that get no quantizer."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from onnxq.errors import Error
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Model
from onnxq.graph.shapes import infer_shapes
from onnxq.numerics.histogram import Histogram
from onnxq.passes.collect import collect, every_activation
from onnxq.passes.plan import ScaleGroup
from onnxq.passes.plan.selection import RangeOverride
from onnxq.passes.prepare import runnable
from onnxq.passes.solve import group_scale
from onnxq.pipeline.calibration import Saved
from onnxq.pipeline.preparation import PreparedModel
from onnxq.runtime.executor import CalibrationData
from onnxq.storage.statistics import SavedStatistics
from onnxq.storage.table import Table, TableRow
from onnxq.targets import target_named


def with_every_activation(prepared: PreparedModel, data: CalibrationData | None, table: Table, saved: Saved) -> Table:
    """The table with rows for the tensors that have no quantizer too, as implicit mode and DLA need."""
    listed = {row.name for row in table.rows if row.kind == "activation"}
    recipe, given = prepared.recipe, saved.rows if isinstance(saved, Table) else []
    carried = [row for row in given if row.kind == "activation" and row.name not in listed]
    listed |= {row.name for row in carried}
    _, wanted = _source_activations(prepared.source, listed)
    histograms: dict[str, Histogram] = {}
    if wanted and recipe.method != "global":
        if isinstance(saved, SavedStatistics) and saved.statistics.histograms.keys() >= set(wanted):
            histograms = saved.statistics.histograms
        elif data is None:
            raise Error("--all-tensors needs samples. Give --data, or statistics from `onnxq calibrate --all-tensors`")
        else:
            histograms = source_histograms(prepared.source, data, listed)
    int8 = target_named(recipe.target).formats["int8"]
    reached = [name for name in wanted if not histograms or histograms[name].total]
    scales = {
        name: group_scale(ScaleGroup.of([name], int8, recipe, RangeOverride()), histograms, recipe) for name in reached
    }
    rows = [TableRow.of(name, "activation", scale) for name, scale in scales.items()]
    return replace(table, rows=[*table.rows, *(replace(row, consumers=[]) for row in carried), *rows])


def source_histograms(model: Model, data: CalibrationData, known: Container[str]) -> dict[str, Histogram]:
    """The histograms of the source model's activations, but for those in `known`."""
    source, names = _source_activations(model, known)
    return data.run_pass(partial(collect, source, dict.fromkeys(names, ()), False)).histograms if names else {}


def _source_activations(model: Model, known: Container[str]) -> tuple[Model, list[str]]:
    """The source's own tensors, of which preparation folds some away."""
    source = inline_local_functions(runnable(model).copy())
    infer_shapes(source)
    return source, [name for name in every_activation(source) if name not in known]
