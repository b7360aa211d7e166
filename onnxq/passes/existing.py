"""The scales that a model's own Q/DQ nodes hold."""

from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Constant, Model, Node
from onnxq.graph.quantizers import levels_type, quantizer_of, unquantized
from onnxq.numerics.scale import Scale
from onnxq.storage.table import TYPE_BITS, TableRow, numbers


def existing_rows(model: Model) -> list[TableRow]:
    """A row for each tensor and way in which it is quantized. Scales that no row can hold have none."""
    rows: dict[tuple[str, str], TableRow] = {}
    for node in model.nodes():
        if node.op == "DequantizeLinear" and (row := _row(node)) is not None:
            known = rows.setdefault((row.name, repr((row.scale, row.zero_point, row.axis))), row)
            known.consumers.extend(x.name for x in node.outputs[0].readers if x.name not in known.consumers)
    return list(rows.values())


def existing_scales(model: Model) -> dict[str, Scale]:
    """The scale that the model has for each activation. Its other readers share that, and need no data."""
    rows = [row for row in existing_rows(model) if row.kind == "activation" and row.axis is None]
    return {row.name: replace(row.as_scale(), method="given") for row in rows}


def _row(dequantizer: Node) -> TableRow | None:
    scale, zero_point = dequantizer.constant(1), dequantizer.constant(2)
    stored = levels_type(dequantizer)
    source, block = unquantized(dequantizer), dequantizer.attrs.get("block_size") or None
    dtype, is_weight = "uint8" if stored is None else str(stored), isinstance(source, Constant)
    if scale is None or dtype not in TYPE_BITS or (zero_point is not None and zero_point.size != scale.size):
        return None
    if (block or scale.ndim > 1) and not (block and is_weight and scale.ndim == source.rank):
        return None
    has_axis = block or scale.size > 1 or (scale.ndim == 1 and is_weight and "axis" in dequantizer.attrs)
    shape = scale.shape if has_axis else ()
    points = np.zeros(shape, int) if zero_point is None else zero_point.astype(int).reshape(shape)
    axis = dequantizer.attrs.get("axis", 1) if has_axis else None
    axis = axis + source.rank if axis is not None and axis < 0 and source.rank else axis
    is_stored = is_weight and quantizer_of(dequantizer) is None
    name = source.name.removesuffix("_quantized") if is_stored else source.name
    kind, weight_shape = ("weight", list(source.values.shape)) if is_weight else ("activation", None)
    steps, zeros = numbers(scale.reshape(shape)), 0 if block and not points.any() else points.tolist()
    return TableRow(name, kind, dtype, TYPE_BITS[dtype], steps, zeros, axis, "given", [], weight_shape, block)
