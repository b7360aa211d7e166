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
from onnxq.pipeline.finishing import Finished
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.request import Request
from onnxq.runtime.executor import CalibrationData
from onnxq.storage.table import TableRow
from onnxq.targets import target_named


def with_every_activation(
    finished: Finished, prepared: PreparedModel, data: CalibrationData | None, request: Request
) -> Finished:
    """With rows in the table for the tensors that have no quantizer too, as implicit mode and DLA need."""
    settings = prepared.settings
    rows = list(finished.table.rows)
    if request.table is not None:
        quantized = _activation_names(rows)
        given = [row for row in request.table.rows if row.kind == "activation" and row.name not in quantized]
        rows += [replace(row, consumers=[]) for row in given]
    listed = _activation_names(rows)
    _, missing = _source_activations(prepared.source, listed)
    histograms: dict[str, Histogram] = {}
    if missing and settings.method != "global":
        if request.stats is not None and request.stats.statistics.histograms.keys() >= set(missing):
            histograms = request.stats.statistics.histograms
        elif data is not None:
            histograms = source_histograms(prepared.source, data, listed)
        else:
            raise Error("--all-tensors needs samples. Give --data, or statistics from `onnxq calibrate --all-tensors`")
        missing = [name for name in missing if histograms[name].total]  # no sample reached the others
    int8 = target_named(settings.target).formats["int8"]
    for name in missing:
        group = ScaleGroup.of([name], int8, settings, RangeOverride())
        rows.append(TableRow.of(name, "activation", group_scale(group, histograms, settings)))
    return replace(finished, table=replace(finished.table, rows=rows))


def source_histograms(model: Model, data: CalibrationData, known: Container[str]) -> dict[str, Histogram]:
    """The histograms of the source model's activations, but for those in `known`."""
    source, names = _source_activations(model, known)
    if not names:
        return {}
    return data.run_pass(partial(collect, source, dict.fromkeys(names, ()), False)).histograms


def _activation_names(rows: list[TableRow]) -> set[str]:
    return {row.name for row in rows if row.kind == "activation"}


def _source_activations(model: Model, known: Container[str]) -> tuple[Model, list[str]]:
    """The source in a form that runs, and its activations that are not `known`. Preparation would fold some away."""
    source = inline_local_functions(runnable(model).copy())
    infer_shapes(source)
    return source, [name for name in every_activation(source) if name not in known]
