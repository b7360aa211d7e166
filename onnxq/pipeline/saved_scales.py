"""Applying a saved scale table, or a TensorRT calibration cache, to a model."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

import numpy as np

from onnxq.errors import Error, quoted
from onnxq.graph.embeddings import embedding_lookups
from onnxq.graph.gating import is_hard_gate
from onnxq.graph.ir import Model
from onnxq.graph.layers import LAYER_OPS, Layer, inner_axis
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import PACKED_BITS
from onnxq.numerics.scale import Scale
from onnxq.options.recipe import Recipe, is_given, is_named
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.existing import existing_scales
from onnxq.passes.plan import Plan, make_plan
from onnxq.passes.solve import FrozenScales
from onnxq.refine.rewriting import apply_rewrites
from onnxq.results.summary import Drift
from onnxq.storage.metadata import ChannelTransform
from onnxq.storage.table import Table, TableRow
from onnxq.targets import target_named
from onnxq.targets.formats.base import WeightOptions

_NOT_IN_TABLE = "the table has no scale for its input"
_INHERITED = (
    *(
        "target",
        "format",
        "block_size",
        "method",
        "percentile",
        "kl_variant",
        "global_scale",
        "asymmetric",
        "activation_bits",
    ),
    *("weight_scale", "per_tensor_weights", "weight_bits", "full_range_weights", "output_mask", "judge_output"),
)
_ADDED_TO = ("include", "quantize_tensor", "overrides")


def table_settings(table: Table) -> Recipe:
    """The settings that a table's scales were made with, as far as it tells."""
    settings = {key: table.recipe[key] for key in (*_INHERITED, *_ADDED_TO) if key in table.recipe}
    formats = Counter(row.format for row in table.rows)
    settings.setdefault("target", "tensorrt" if "fp8" in formats else "onnxruntime")  # which takes every width
    if "format" not in settings and formats:  # it was read out of a model, or is of INT8
        usual = settings["format"] = formats.most_common(1)[0][0]
        others = {name: row.format for row in _weight_rows(table) for name in row.consumers if row.format != usual}
        settings["overrides"] = [
            *settings.get("overrides", ()),
            *({"nodes": x, "format": y} for x, y in others.items()),
        ]
    if any(row.format == "int8" and row.dtype.endswith("int4") for row in _weight_rows(table)):
        settings.setdefault("weight_bits", PACKED_BITS)  # which is what raises the opset for them
    try:
        return Recipe(**settings)
    except Error as refusal:
        raise Error(f'{table.label}, under "recipe": {refusal}') from None


def inherit_settings(recipe: Recipe, table: Table, has_data: bool) -> Recipe:
    """The recipe with the table's setting for each option that was not given. Its lists add to the table's."""
    recorded = table_settings(table)
    if recipe.target != table.recipe.get("target", recipe.target) and is_given(recipe, "target"):
        _require_target(table, recipe.target)
    if recipe.format != recorded.format and (is_named(recipe, "format") or recipe.format != Recipe.format):
        raise Error(
            f"got --format {recipe.format}, and {table.label} is for {recorded.format}. Drop --format, or calibrate "
            "again with --data and no --scales"
        )
    known = {*table.recipe, *(() if recipe.refresh_weight_scales else ["weight_bits"])}
    taken = {key: getattr(recorded, key) for key in _INHERITED if key in known and not is_given(recipe, key)}
    for key in _ADDED_TO:
        own = getattr(recipe, key)
        taken[key] = [*(entry for entry in getattr(recorded, key) if entry not in own), *own]
    taken["format"] = recorded.format
    # Bias corrections and compensated rounding are in no table, so they are redone where there are samples.
    return replace(recipe, **taken, refine=recipe.refine or (_recorded_refinement(table) if has_data else "none"))


def not_redone_warnings(asked: Recipe, table: Table | None, has_data: bool) -> list[str]:
    """A warning where a table was made with refinement, and there are no samples to redo that with."""
    if table is None or has_data or asked.refine is not None or _recorded_refinement(table) == "none":
        return []
    steps = "bias correction" if _recorded_refinement(table) == "fast" else "bias correction and compensated rounding"
    return [
        f"with no samples, the {steps} of the run that made {table.label} could not be redone, so this file may be "
        "less accurate than that run's. Add --data, or --refine none to go without"
    ]


def _recorded_refinement(table: Table) -> str:
    """The refinement that redoes the table's own. All that `best` adds is among its rewrites."""
    recorded = table.recipe.get("refine")
    return "fast" if recorded == "fast" else "full" if recorded in ("full", "best") else "none"


def plan_from_table(prepared: Model, recipe: Recipe, table: Table) -> PlannedModel:
    """The model with the table's rewrites, placement and frozen scales."""
    if table.unrecorded_rewrites:
        raise Error(f"{table.label} was read out of a smoothed model, and lacks the factors. Give its .scales.json")
    is_cache = all(row.method == "cache" for row in table.rows)
    asked = {*recipe.quantize_tensor, *(x.tensor for x in recipe.overrides if x.quantize)}
    rows = [row for row in table.rows if row.consumers or is_cache or row.kind == "weight" or row.name in asked]
    model, transforms = _rewritten(prepared, table, rows)
    known = prepared.tensors().keys() | model.tensors().keys()
    rows = _without_inner_rows(model, [row for row in rows if row.dtype != "int32"], known)
    activations = [row for row in rows if row.kind == "activation"]
    _require_same(table, prepared, [] if is_cache else _foreign(rows, known), [])
    # The table's own placement wins over the rules, which may have left some of its layers in float.
    inclusions, tensors = _inclusions(model, rows), model.tensors()
    kept = [name for name in recipe.quantize_tensor if name in tensors]  # a rewrite renames what it changes
    placed = replace(recipe, overrides=[*inclusions, *recipe.overrides], quantize_tensor=kept)
    listed = {name for row in rows if row.kind == "weight" for name in row.consumers}
    unlisted = {node.name: _NOT_IN_TABLE for node in embedding_lookups(model) if node.name not in listed}
    whole = make_plan(model, placed, unlisted | (table.float_layers or {}))
    own, ranged = existing_scales(model), set[str]()
    if any(x.amax for x in recipe.overrides):
        recorded = replace(placed, overrides=[*inclusions, *table_settings(table).overrides])
        ranged = _given_new_ranges(model, whole, make_plan(model, recorded, table.float_layers or {}), own)
    scales = own | _activation_scales(model, whole, activations, recipe, table.label)
    scales = {name: scale for name, scale in scales.items() if name not in ranged}
    _require_formats(table, whole)
    missing = {name: _NOT_IN_TABLE for name in whole.sites if name not in scales and name not in ranged}
    plan = make_plan(model, placed, table.float_layers or {}, missing, within=whole)
    layers = [layer for layer in plan.quantized_layers(model) if layer.has_float_weight]
    uncovered = [layer.name for layer in plan.layers if layer.float_reason == _NOT_IN_TABLE]
    if table.float_layers is not None or not layers:
        nodes = model.nodes_by_name()
        unknown = [row.name for row in rows] if not layers else []
        _require_same(table, model, unknown, [nodes[x].inputs[0].name for x in uncovered if not nodes[x].source_op])
    lookups = _embedding_rows(model, plan, rows)
    weights = _weight_scales(model, layers, table, recipe) | {name: row.as_scale() for name, row in lookups.items()}
    factors = {name: np.array(row.factors, np.float32) for name, row in lookups.items() if row.factors}
    cached = {name for name, scale in scales.items() if scale.method == "cache"}
    frozen = FrozenScales(scales, {} if recipe.refresh_weight_scales else weights, False, cached, factors)
    return PlannedModel(model, recipe, plan, frozen, table.rewrites, transforms)


def weight_drifts(candidate: Candidate) -> list[Drift]:
    """How far each weight and each embedding table has moved from the scales that it is quantized with."""
    weights = candidate.solution.weights
    layers = [layer for layer in candidate.plan.quantized_layers(candidate.model) if layer.has_float_weight]
    drifts = [_drift(layer.node.name, layer.weight, weights[layer.node.name].scale) for layer in layers]
    nodes = candidate.model.nodes_by_name()
    for name in candidate.plan.embeddings:
        if name in candidate.frozen.weights:  # a tied one drifts with its layer
            table = nodes[name].inputs[0].values
            factors = weights[name].factors
            drifts.append(_drift(name, table if factors is None else table / factors, weights[name].scale))
    return drifts


def _drift(name: str, values: Array, scale: Scale) -> Drift:
    levels = scale.in_levels(values)
    clipped = np.count_nonzero((levels > scale.format.high + 0.5) | (levels < scale.format.low - 0.5))
    used = np.minimum(scale.granularity.reduce(np.maximum, np.abs(levels)) / scale.format.high, 1)
    unused = 1 - used[used > 0].mean() if used.any() else 0
    return Drift(name, float(100 * clipped / levels.size), float(100 * unused), bool(scale.granularity.block))


def _rewritten(prepared: Model, table: Table, rows: list[TableRow]) -> tuple[Model, dict[str, ChannelTransform]]:
    """The model with the table's rewrites. Where one does not fit, the tensors that differ say more of why."""
    try:
        return apply_rewrites(prepared, table.rewrites)
    except Error:
        _require_same(table, prepared, _foreign(rows, prepared.tensors()), [])
        raise


def _foreign(rows: list[TableRow], tensors: Container[str]) -> list[str]:
    return [row.name for row in rows if row.kind == "activation" and row.name not in tensors]


def _without_inner_rows(model: Model, rows: list[TableRow], tensors: Container[str]) -> list[TableRow]:
    """Without the rows of the tensors that `emit` adds inside an integer op, whose scales follow from the op.

    None is in the model, and each is read by a hard gate or by an op with a uint8 constant that is no layer.
    """
    nodes = model.nodes()
    with_constants = {name for row in rows if row.kind == "weight" and row.dtype == "uint8" for name in row.consumers}
    integer_ops = with_constants - {node.name for node in nodes if node.kind in LAYER_OPS}
    integer_ops |= {node.name for node in nodes if is_hard_gate(node)}
    return [row for row in rows if row.name in tensors or integer_ops.isdisjoint(row.consumers)]


def _inclusions(model: Model, rows: list[TableRow]) -> list[dict[str, object]]:
    nodes = model.nodes_by_name()
    names = {name: None for row in rows if row.kind == "weight" for name in row.consumers if name in nodes}
    return [{"nodes": name, "quantize": True} for name in names]


def _given_new_ranges(model: Model, plan: Plan, recorded: Plan, own: Container[str]) -> set[str]:
    """The activations whose `amax` wins over the table. One that the table was made with is in its scales already.

    An `amax` is in the source's units, so it cannot apply to a rewritten tensor. A model's own scales never change.
    """
    tensors, before = model.tensors(), {name: group.amax for group in recorded.groups for name in group.tensors}
    changed = [x.tensors for x in plan.groups if x.amax and any(before.get(name) != x.amax for name in x.tensors)]
    return {name for names in changed if not any(tensors[x].origin or x in own for x in names) for name in names}


def _activation_scales(model: Model, plan: Plan, rows: list[TableRow], recipe: Recipe, label: str) -> dict[str, Scale]:
    by_name: dict[str, list[tuple[TableRow, Scale]]] = {}
    for row in rows:
        by_name.setdefault(row.name, []).append((row, row.as_scale()))
    tensors, scales = model.tensors(), {}
    for name, sites in plan.sites.items():
        found = by_name.get(tensors[name].origin or name, [])
        readers = {site.node for site in sites}
        if found:
            row, scale = max(found, key=lambda pair: len(readers.intersection(pair[0].consumers)))
            scales[name] = _runnable(row, scale, recipe, label)
    return scales


def _weight_scales(model: Model, layers: list[Layer], table: Table, recipe: Recipe) -> dict[str, Scale]:
    """Each layer's weight scales: by the layer's name, since exporters renumber weights, else by the weight's."""
    rows = _weight_rows(table)
    by_layer, by_name = {name: row for row in rows for name in row.consumers}, {row.name: row for row in rows}
    scales, misfits, is_own_target = {}, [], table.recipe.get("target") == recipe.target
    for layer in layers:
        row = by_layer.get(layer.node.name) or by_name.get(layer.weight_tensor.name)
        if row is not None:
            scale, shape = _runnable(row, row.as_scale(), recipe, table.label), list(layer.weight.shape)
            stored_shape = row.shape
            if row.block_size and len(shape) == 2 and scale.axis != inner_axis(layer.node, 1) % 2:
                scale, stored_shape = _transposed(scale), row.shape and row.shape[::-1]  # the file has it as [K, N]
            fits = scale.axis is None or (
                -len(shape) <= scale.axis < len(shape) and scale.granularity.scale_shape(shape) == scale.step.shape
            )
            if not fits or stored_shape not in (None, shape):
                misfits.append(f"{row.name!r} is {shape}, not {row.shape or f'{scale.step.size} channels'}")
            scales[layer.node.name] = _within_target(scale, layer, recipe) if is_own_target else scale
        elif table.float_layers is not None and rows:
            misfits.append(f"{layer.weight_tensor.name!r} is not in the table")
    if misfits:
        more = f", and {len(misfits) - 5} more" if len(misfits) > 5 else ""
        raise Error(f"{table.label} is for another architecture than {model.label}: {'; '.join(misfits[:5])}{more}")
    return scales


def _weight_rows(table: Table) -> list[TableRow]:
    return [row for row in table.rows if row.kind == "weight" and row.dtype != "int32"]


def _transposed(scale: Scale) -> Scale:
    granularity = replace(scale.granularity, axis=1 - (scale.axis or 0))
    return replace(scale, step=scale.step.T, zero_point=scale.zero_point.T, granularity=granularity)


def _require_formats(table: Table, plan: Plan) -> None:
    """Refuse an override that gives a layer another format than its scales are for."""
    recorded = {name: row.format for row in (*table.rows, *_weight_rows(table)) for name in row.consumers}
    for layer in plan.layers:
        if layer.is_quantized and (name := recorded.get(layer.name, layer.format)) != layer.format:
            raise Error(
                f"got the format {layer.format} for {layer.name!r}, and {table.label} has {name} scales for it. Drop "
                "that override, or calibrate again with --data and no --scales"
            )


def _embedding_rows(model: Model, plan: Plan, rows: list[TableRow]) -> dict[str, TableRow]:
    """By lookup, the rows of the embedding tables that have their own. A tied one has its layer's."""
    nodes = model.nodes_by_name()
    found: dict[str, TableRow] = {}
    for row in rows:
        if not row.consumers or not set(row.consumers) <= set(plan.embeddings):
            continue
        length, width = nodes[row.consumers[0]].inputs[0].values.shape
        has_columns = row.factors is None or len(row.factors) == width
        if row.dtype == "int8" and row.axis == 0 and np.size(row.scale) == length and has_columns:
            found |= dict.fromkeys(row.consumers, row)
    return found


def _within_target(scale: Scale, layer: Layer, recipe: Recipe) -> Scale:
    """The scale with only the levels that the target gives such a weight. A row holds its width, but not these."""
    stored = scale.format
    options = WeightOptions(stored.bits, stored.asymmetric, True, recipe.full_range_weights)
    allowed = target_named(recipe.target).formats["int8"].weight_spec(layer, options).format
    if stored.dtype != allowed.dtype or scale.granularity.block:
        return scale
    return replace(scale, format=replace(stored, low=max(stored.low, allowed.low), high=min(stored.high, allowed.high)))


def _require_target(table: Table, target: str) -> None:
    """Refuse a table that was made for another target, in a format that this one cannot run."""
    rows = [row for row in table.rows if row.consumers and row.dtype != "int32"]
    misfit = next((row for row in rows if not _is_symmetric(row)), None)
    if misfit is not None and target_named(target).needs_symmetric_scales:
        made_for = table.recipe["target"]
        raise Error(
            f"{table.label} was made for the target {made_for!r}: {misfit.name!r} is not symmetric {misfit.format}, "
            f"which the target {target!r} needs. Use --target {made_for}, or calibrate again with --data and no "
            "--scales"
        )


def _is_symmetric(row: TableRow) -> bool:
    """Whether a row is of a signed type that TensorRT has, with no zero point."""
    is_known = row.dtype == "int4" if row.block_size else row.dtype == "int8" or row.format == "fp8"
    return is_known and not np.any(row.zero_point)


def _runnable(row: TableRow, scale: Scale, recipe: Recipe, label: str) -> Scale:
    if row.kind == "activation" and row.axis is not None:
        raise Error(f"{label}: got a scale per channel for the activation {row.name!r}, expected one in all")
    if not _is_symmetric(row) and target_named(recipe.target).needs_symmetric_scales:
        raise Error(
            f"{label}: {row.name!r} is not symmetric {row.format}, which TensorRT needs. Use --target onnxruntime"
        )
    return scale


def _require_same(table: Table, model: Model, only_in_table: list[str], only_in_model: list[str]) -> None:
    if only_in_table or only_in_model:
        sides = (("only in the table", only_in_table), ("only in the model", only_in_model))
        listed = "; ".join(f"{side}: {quoted(dict.fromkeys(names))}" for side, names in sides if names)
        raise Error(f"{table.label} is for another architecture than {model.label}. Tensors {listed}")
