"""Planning a model by a saved scale table, or by a TensorRT calibration cache."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from onnxq.errors import Error, quoted
from onnxq.graph.embeddings import embedding_lookups
from onnxq.graph.gating import is_hard_gate
from onnxq.graph.ir import Model
from onnxq.graph.layers import LAYER_OPS
from onnxq.options.override import Override
from onnxq.options.recorded import recorded_options, weight_rows
from onnxq.options.settings import Settings
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.existing import existing_scales
from onnxq.passes.plan import Plan, make_plan
from onnxq.passes.solve import FrozenScales
from onnxq.pipeline.table_rows import activation_scales, embedding_rows, weight_scales
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.storage.metadata import ChannelTransform
from onnxq.storage.table import Table, TableRow

_NOT_IN_TABLE = "the table has no scale for its input"


def plan_from_table(prepared: Model, settings: Settings, table: Table) -> PlannedModel:
    """The model with the table's rewrites, placement and frozen scales."""
    if table.unrecorded_rewrites:
        raise Error(f"{table.label} was read out of a smoothed model, and lacks the factors. Give its .scales.json")
    is_cache = all(row.method == "cache" for row in table.rows)
    rows = table.rows if is_cache else _placed_rows(table, settings)
    model, transforms = _rewritten(prepared, table, rows)
    known_tensors = prepared.tensors().keys() | model.tensors().keys()
    rows = _without_derived_rows(model, rows, known_tensors)
    if not is_cache:
        _require_same_tensors(table, prepared, only_in_table=_unknown_activations(rows, known_tensors))

    # The table's own placement wins over the rules, which may have left some of its layers in float.
    float_layers = table.float_layers or {}
    inclusions = _inclusions(model, rows)
    placed = _with_placement(model, settings, inclusions)
    full_plan = make_plan(model, placed, _unlisted_lookups(model, rows) | float_layers)

    own_scales = existing_scales(model)
    overridden: set[str] = set()
    if any(override.amax for override in settings.overrides):
        recorded = replace(placed, overrides=(*inclusions, *recorded_options(table).get("overrides", ())))
        overridden = _with_new_amax(model, full_plan, make_plan(model, recorded, float_layers), own_scales)
    scales = own_scales | activation_scales(model, full_plan, rows, settings, table.label)
    scales = {name: scale for name, scale in scales.items() if name not in overridden}
    _require_formats(table, full_plan)

    missing = {name: _NOT_IN_TABLE for name in full_plan.sites if name not in scales and name not in overridden}
    plan = make_plan(model, placed, float_layers, missing, within=full_plan)
    _require_coverage(table, model, plan, rows)

    lookups = embedding_rows(model, plan, rows)
    weights = weight_scales(model, plan, table, settings) | {name: row.as_scale() for name, row in lookups.items()}
    factors = {name: np.array(row.factors, np.float32) for name, row in lookups.items() if row.factors}
    cached = {name for name, scale in scales.items() if scale.method == "cache"}
    frozen = FrozenScales(
        activations=scales,
        weights={} if settings.refresh_weight_scales else weights,
        ranges_are_free=False,
        widenable=cached,
        column_factors=factors,
    )
    return PlannedModel(model, settings, plan, frozen, table.rewrites, transforms)


def _placed_rows(table: Table, settings: Settings) -> list[TableRow]:
    """The rows that get a quantizer. Those that --all-tensors added get one only if the user asks for it."""
    asked = {*settings.quantize_tensor, *(override.tensor for override in settings.overrides if override.quantize)}
    return [row for row in table.rows if row.consumers or row.kind == "weight" or row.name in asked]


def _rewritten(prepared: Model, table: Table, rows: list[TableRow]) -> tuple[Model, dict[str, ChannelTransform]]:
    """The model with the table's rewrites."""
    try:
        return apply_rewrites(prepared, table.rewrites)
    except Error:
        # If the table is for another architecture, that is the clearer message.
        _require_same_tensors(table, prepared, only_in_table=_unknown_activations(rows, prepared.tensors()))
        raise


def _unknown_activations(rows: list[TableRow], tensors: Container[str]) -> list[str]:
    return [row.name for row in rows if row.kind == "activation" and row.name not in tensors]


def _without_derived_rows(model: Model, rows: list[TableRow], tensors: Container[str]) -> list[TableRow]:
    """Without the rows whose scales `emit` works out: of biases, and of the tensors that it adds inside an integer op.

    No such tensor is in the model, and each is read by a hard gate, or by an op with a uint8 constant that is no layer.
    """
    rows = [row for row in rows if row.dtype != "int32"]
    nodes = model.nodes()
    with_constants = {name for row in rows if row.kind == "weight" and row.dtype == "uint8" for name in row.consumers}
    integer_ops = with_constants - {node.name for node in nodes if node.kind in LAYER_OPS}
    integer_ops |= {node.name for node in nodes if is_hard_gate(node)}
    return [row for row in rows if row.name in tensors or integer_ops.isdisjoint(row.consumers)]


def _weight_readers(rows: list[TableRow]) -> dict[str, None]:
    return {name: None for row in rows if row.kind == "weight" for name in row.consumers}


def _inclusions(model: Model, rows: list[TableRow]) -> list[Override]:
    nodes = model.nodes_by_name()
    return [Override(nodes=name, quantize=True) for name in _weight_readers(rows) if name in nodes]


def _with_placement(model: Model, settings: Settings, inclusions: list[Override]) -> Settings:
    tensors = model.tensors()
    still_named = tuple(name for name in settings.quantize_tensor if name in tensors)  # a rewrite renames tensors
    return replace(settings, overrides=(*inclusions, *settings.overrides), quantize_tensor=still_named)


def _unlisted_lookups(model: Model, rows: list[TableRow]) -> dict[str, str]:
    """The embedding lookups that stay float, each with the reason."""
    listed = _weight_readers(rows)
    return {node.name: _NOT_IN_TABLE for node in embedding_lookups(model) if node.name not in listed}


def _with_new_amax(model: Model, plan: Plan, recorded: Plan, own_scales: Container[str]) -> set[str]:
    """The activations whose `amax` wins over the table. One that the table was made with is in its scales already.

    An `amax` is in the source's units, so it cannot apply to a rewritten tensor. A model's own scales never change.
    """
    tensors = model.tensors()
    recorded_amax = {name: group.amax for group in recorded.groups for name in group.tensors}
    names: set[str] = set()
    for group in plan.groups:
        is_new = group.amax and any(recorded_amax.get(name) != group.amax for name in group.tensors)
        is_fixed = any(tensors[name].origin or name in own_scales for name in group.tensors)
        if is_new and not is_fixed:
            names.update(group.tensors)
    return names


def _require_formats(table: Table, plan: Plan) -> None:
    """Refuse an override that gives a layer another format than its scales are for."""
    recorded = {name: row.format for row in (*table.rows, *weight_rows(table)) for name in row.consumers}
    for layer in plan.layers:
        table_format = recorded.get(layer.name, layer.format)
        if layer.is_quantized and table_format != layer.format:
            raise Error(
                f"got the format {layer.format} for {layer.name!r}, and {table.label} has {table_format} scales for "
                "it. Drop that override, or calibrate again with --data and no --scales"
            )


def _require_coverage(table: Table, model: Model, plan: Plan, rows: list[TableRow]) -> None:
    """Refuse a table that fits no layer, or one of a whole model that lacks some of this model's layers."""
    fits_no_layer = not any(layer.has_float_weight for layer in plan.quantized_layers(model))
    if table.float_layers is None and not fits_no_layer:
        return
    nodes = model.nodes_by_name()
    uncovered = [nodes[layer.name] for layer in plan.layers if layer.float_reason == _NOT_IN_TABLE]
    _require_same_tensors(
        table,
        model,
        only_in_table=[row.name for row in rows] if fits_no_layer else [],
        only_in_model=[node.inputs[0].name for node in uncovered if not node.source_op],
    )


def _require_same_tensors(
    table: Table, model: Model, only_in_table: list[str], only_in_model: list[str] | None = None
) -> None:
    sides = {"only in the table": only_in_table, "only in the model": only_in_model}
    listed = "; ".join(f"{side}: {quoted(dict.fromkeys(names))}" for side, names in sides.items() if names)
    if listed:
        raise Error(f"{table.label} is for another architecture than {model.label}. Tensors {listed}")
