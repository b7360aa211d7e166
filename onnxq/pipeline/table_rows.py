"""Finding, among a saved table's rows, the scale of each activation, weight and embedding table of a plan."""

from dataclasses import replace

import numpy as np

from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer, inner_axis
from onnxq.numerics.integer_format import INT8, symmetric_integers
from onnxq.numerics.scale import UNSIGNED_OFFSET, Scale
from onnxq.options.recorded import is_symmetric, weight_rows
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan
from onnxq.storage.table import Table, TableRow
from onnxq.targets import target_named
from onnxq.targets.formats.base import WeightOptions

_MOST_NAMED_MISFITS = 5


def activation_scales(
    model: Model, plan: Plan, rows: list[TableRow], settings: Settings, label: str
) -> dict[str, Scale]:
    """The scale of each activation that has a row. Of several rows, it takes the one with most readers in common."""
    by_name: dict[str, list[tuple[TableRow, Scale]]] = {}
    for row in rows:
        if row.kind == "activation":
            by_name.setdefault(row.name, []).append((row, row.as_scale()))
    tensors = model.tensors()
    scales = {}
    for name, sites in plan.sites.items():
        readers = {site.node for site in sites}
        if found := by_name.get(tensors[name].origin or name):
            row, scales[name] = max(found, key=lambda pair: len(readers.intersection(pair[0].consumers)))
            _require_runnable(row, settings, label)
    return scales


def weight_scales(model: Model, plan: Plan, table: Table, settings: Settings) -> dict[str, Scale]:
    """Each layer's weight scales: by the layer's name, since exporters renumber weights, else by the weight's."""
    rows = weight_rows(table)
    by_layer = {name: row for row in rows for name in row.consumers}
    by_name = {row.name: row for row in rows}
    is_own_target = table.recipe.get("target") == settings.target
    scales = {}
    misfits = []
    for layer in plan.quantized_layers(model):
        if not layer.has_float_weight:
            continue
        row = by_layer.get(layer.node.name) or by_name.get(layer.weight_tensor.name)
        if row is None:
            if rows and table.float_layers is not None:
                misfits.append(f"{layer.weight_tensor.name!r} is not in the table")
            continue
        scale, stored_shape = _oriented(row, layer)
        _require_runnable(row, settings, table.label)
        shape = list(layer.weight.shape)
        if not _fits(scale, shape) or stored_shape not in (None, shape):
            expected = row.shape or f"{scale.step.size} channels"
            misfits.append(f"{row.name!r} is {shape}, not {expected}")
        scales[layer.node.name] = _within_target(scale, layer, settings) if is_own_target else scale
    if misfits:
        listed = "; ".join(misfits[:_MOST_NAMED_MISFITS])
        if len(misfits) > _MOST_NAMED_MISFITS:
            listed += f", and {len(misfits) - _MOST_NAMED_MISFITS} more"
        raise Error(f"{table.label} is for another architecture than {model.label}: {listed}")
    return scales


def embedding_rows(model: Model, plan: Plan, rows: list[TableRow]) -> dict[str, TableRow]:
    """By lookup, the rows of the embedding tables that have their own. A tied one has its layer's."""
    nodes = model.nodes_by_name()
    found: dict[str, TableRow] = {}
    for row in rows:
        if not row.consumers or not set(row.consumers) <= set(plan.embeddings):
            continue
        length, width = nodes[row.consumers[0]].inputs[0].values.shape
        fits_rows = row.axis == 0 and np.size(row.scale) == length
        fits_columns = row.factors is None or len(row.factors) == width
        if row.dtype == "int8" and fits_rows and fits_columns:
            found |= dict.fromkeys(row.consumers, row)
    return found


def _oriented(row: TableRow, layer: Layer) -> tuple[Scale, list[int] | None]:
    """A row's scale and shape, as the layer holds its weight. A file has every weight in blocks as [K, N]."""
    scale = row.as_scale()
    if not row.block_size or layer.weight.ndim != 2 or scale.axis == inner_axis(layer.node, 1) % 2:
        return scale, row.shape
    granularity = replace(scale.granularity, axis=1 - (scale.axis or 0))
    transposed = replace(scale, step=scale.step.T, zero_point=scale.zero_point.T, granularity=granularity)
    return transposed, row.shape and row.shape[::-1]


def _fits(scale: Scale, shape: list[int]) -> bool:
    if scale.axis is None:
        return True
    return -len(shape) <= scale.axis < len(shape) and scale.granularity.scale_shape(shape) == scale.step.shape


def _within_target(scale: Scale, layer: Layer, settings: Settings) -> Scale:
    """The scale with only the levels that the target gives such a weight. A row holds its width, but not these."""
    stored = scale.format
    options = WeightOptions(
        stored.bits,
        stored.asymmetric,
        per_tensor=True,
        full_range=settings.full_range_weights,
        prefers_accuracy=settings.prefer == "accuracy",
    )
    allowed = target_named(settings.target).formats["int8"].weight_spec(layer, options).format
    if allowed.is_stored_unsigned and stored.dtype == "uint8":
        return _signed(scale)
    if stored.dtype != allowed.dtype or scale.granularity.block:
        return scale
    within = replace(allowed, low=max(stored.low, allowed.low), high=min(stored.high, allowed.high))
    return replace(scale, format=replace(within, asymmetric=stored.asymmetric))


def _signed(scale: Scale) -> Scale:
    """A scale of uint8 levels, for the int8 ones that are stored as those."""
    zero_point = scale.zero_point - UNSIGNED_OFFSET
    levels = replace(INT8, asymmetric=True) if zero_point.any() else symmetric_integers(8)
    return replace(scale, format=replace(levels, is_stored_unsigned=True), zero_point=np.asarray(zero_point))


def _require_runnable(row: TableRow, settings: Settings, label: str) -> None:
    if row.kind == "activation" and row.axis is not None:
        raise Error(f"{label}: got a scale per channel for the activation {row.name!r}, expected one in all")
    if not is_symmetric(row) and target_named(settings.target).needs_symmetric_scales:
        raise Error(
            f"{label}: {row.name!r} is not symmetric {row.format}, which TensorRT needs. Use --target onnxruntime"
        )
