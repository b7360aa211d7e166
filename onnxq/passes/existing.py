"""The scales that a model's own Q/DQ nodes hold."""

from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.graph.quantizers import levels_type, quantizer_of, unquantized
from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import Scale
from onnxq.storage.table import TYPE_BITS, TableRow, numbers


def existing_rows(model: Model) -> list[TableRow]:
    """A row for each tensor and each way in which it is quantized. A scale that no row can hold is left out."""
    rows: dict[tuple[str, str], TableRow] = {}
    for node in model.nodes():
        row = _row(node) if node.op == "DequantizeLinear" else None
        if row is None:
            continue
        parameters = repr((row.scale, row.zero_point, row.axis))
        row = rows.setdefault((row.name, parameters), row)
        for reader in node.outputs[0].readers:
            if reader.name not in row.consumers:
                row.consumers.append(reader.name)
    return list(rows.values())


def existing_scales(model: Model) -> dict[str, Scale]:
    """The scale that the model has for each activation. The activation's other readers share it, and need no data."""
    rows = [row for row in existing_rows(model) if row.kind == "activation" and row.axis is None]
    return {row.name: replace(row.as_scale(), method="given") for row in rows}


def _row(dequantizer: Node) -> TableRow | None:
    """The row for a DQ, with no consumers yet, or None if no row can hold its scale."""
    scale = dequantizer.constant(1)
    zero_point = dequantizer.constant(2)
    if scale is None or (zero_point is not None and zero_point.size != scale.size):
        return None
    stored_type = levels_type(dequantizer)
    dtype = "uint8" if stored_type is None else str(stored_type)
    if dtype not in TYPE_BITS:
        return None

    source = unquantized(dequantizer)
    is_weight = isinstance(source, Constant)
    block = dequantizer.attrs.get("block_size") or None
    is_weight_in_blocks = block is not None and is_weight and scale.ndim == source.rank
    if (block or scale.ndim > 1) and not is_weight_in_blocks:
        return None

    axis = _axis(dequantizer, scale, source)
    shape = () if axis is None else scale.shape
    zero_points = np.zeros(shape, int) if zero_point is None else zero_point.astype(int).reshape(shape)
    is_stored_as_levels = is_weight and quantizer_of(dequantizer) is None
    return TableRow(
        name=source.name.removesuffix("_quantized") if is_stored_as_levels else source.name,
        kind="weight" if is_weight else "activation",
        dtype=dtype,
        bits=TYPE_BITS[dtype],
        scale=numbers(scale.reshape(shape)),
        zero_point=0 if block and not zero_points.any() else zero_points.tolist(),
        axis=axis,
        method="given",
        shape=list(source.values.shape) if is_weight else None,
        block_size=block,
    )


def _axis(dequantizer: Node, scale: Array, source: Tensor) -> int | None:
    """The axis that the scales run along, counted from the front where the rank is known. None for one scale in all."""
    has_one_channel = scale.ndim == 1 and isinstance(source, Constant) and "axis" in dequantizer.attrs
    if not (dequantizer.attrs.get("block_size") or scale.size > 1 or has_one_channel):
        return None
    axis = dequantizer.attrs.get("axis", 1)
    if axis < 0 and source.rank:
        axis += source.rank
    return axis
