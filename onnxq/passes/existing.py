"""The scales that a model's own Q/DQ nodes hold."""

from dataclasses import replace

import numpy as np

from onnxq.formats.table import TableRow, numbers
from onnxq.graph.ir import Constant, Model, Node
from onnxq.graph.quantizers import quantizer_of, unquantized
from onnxq.numerics.scale import Scale

_INTEGER_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")


def existing_rows(model: Model) -> list[TableRow]:
    """A row for each tensor and way in which it is quantized. Scales that no row can hold, as per block, have none."""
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
    if scale is None or scale.ndim > 1 or dequantizer.attrs.get("block_size"):
        return None
    source, stored = unquantized(dequantizer), dequantizer.inputs[0].dtype
    dtype = str(zero_point.dtype if zero_point is not None else "uint8" if stored is None else stored)
    if dtype not in _INTEGER_TYPES or (zero_point is not None and zero_point.size != scale.size):
        return None
    is_weight = isinstance(source, Constant)
    by_channel = scale.size > 1 or (scale.ndim == 1 and is_weight and "axis" in dequantizer.attrs)
    shape = scale.shape if by_channel else ()
    points = np.zeros(shape, int) if zero_point is None else zero_point.astype(int).reshape(shape)
    axis = dequantizer.attrs.get("axis", 1) if by_channel else None
    axis = axis + source.rank if axis is not None and axis < 0 and source.rank else axis
    name = source.name.removesuffix("_quantized") if quantizer_of(dequantizer) is None else source.name
    kind, bits = "weight" if is_weight else "activation", int(dtype.lstrip("uint"))
    weight_shape = list(source.values.shape) if is_weight else None
    steps = numbers(scale.reshape(shape))
    return TableRow(name, kind, dtype, bits, steps, points.tolist(), axis, "given", [], weight_shape)
