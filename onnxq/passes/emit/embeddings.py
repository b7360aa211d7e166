"""Storing embedding tables as INT8, with a scale for each row.

    ids ─┬─ Gather (levels) ─ Cast ─ Mul ─ Mul (the smoothing of the columns, undone)
         └─ Gather (scales) ─────────┘

Only the rows that are looked up become floats. Behind a DQ, onnxruntime would expand the whole table in every run.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import inner_axis
from onnxq.numerics.arrays import Array
from onnxq.numerics.scale import UNSIGNED_OFFSET
from onnxq.passes.emit.writer import Writer
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution


class _StoredTable(NamedTuple):
    levels: Tensor
    steps: Tensor
    """One for each row, as a column."""


def write_embeddings(model: Model, plan: Plan, solution: Solution, writer: Writer) -> None:
    """Rewrite the plan's lookups. A table that is tied to an INT8 layer is stored once, as that layer's levels."""
    nodes = model.nodes_by_name()
    quantized = {layer.name for layer in plan.layers if layer.is_quantized}
    stored: dict[Node | Tensor, _StoredTable] = {}
    for name in plan.embeddings:
        lookup = nodes[name]
        table = lookup.inputs[0]
        tie = solution.ties.get(name)
        factors: Array | None
        if tie is not None and tie.layer in quantized:
            tied_layer = nodes[tie.layer]
            weight = solution.weights[tie.layer]
            factors = tie.factors
        else:
            tied_layer = None
            weight = solution.weights[name]
            factors = weight.factors
        key = table if tied_layer is None else tied_layer
        if key not in stored:
            stored[key] = _store(model, table, weight, tied_layer)
        writer.record_lookup(lookup, table, weight)
        _rewrite_lookup(model, lookup, stored[key], factors)


def _store(model: Model, table: Tensor, weight: QuantizedWeight, tied_layer: Node | None) -> _StoredTable:
    if tied_layer is None:
        levels: Tensor = model.constant(f"{table.name}_quantized", weight.levels)
    else:
        levels = _levels_by_row(model, tied_layer)
    steps = np.broadcast_to(weight.scale.step, len(table.values)).astype(np.float32)
    return _StoredTable(levels, model.constant(f"{table.name}_scale", steps[:, None]))


def _levels_by_row(model: Model, layer: Node) -> Tensor:
    """A layer's levels, stored with a row for each token. onnxruntime folds the Transpose when it loads the model."""
    dequantizer = layer.inputs[1].inputs[0]
    levels = dequantizer.inputs[0]
    if inner_axis(layer, 1) == -1:
        return levels
    rows = Constant(levels.name, np.ascontiguousarray(levels.values.T))
    transposed = model.variable(f"{levels.name}_transposed", levels.dtype, levels.shape)
    model.add(dequantizer.graph, "Transpose", [rows], transposed, perm=[1, 0])
    dequantizer.set_input(0, transposed)
    return rows


def _rewrite_lookup(model: Model, lookup: Node, table: _StoredTable, factors: Array | None) -> None:
    """Make the Gather read the levels, and add the nodes that turn its rows into floats."""
    ids = lookup.inputs[1]
    result = lookup.outputs[0]

    def add(op: str, *operands: Tensor | Array, **attrs: object) -> Tensor:
        output = model.variable(f"{result.name}_{op.lower()}", FLOAT32)
        return model.add(lookup.graph, op, operands, output, **attrs)

    lookup.set_input(0, table.levels)
    lookup.outputs[0] = model.variable(f"{result.name}_quantized", table.levels.dtype, result.shape)
    rows = add("Cast", lookup.outputs[0], to=TensorProto.FLOAT)
    if table.levels.dtype == np.uint8:  # those of a tied layer
        rows = add("Sub", rows, np.array(UNSIGNED_OFFSET, np.float32))
    steps = add("Gather", table.steps, ids)
    if factors is None or (factors == 1).all():
        model.add(lookup.graph, "Mul", [rows, steps], result)
    else:
        smoothed = add("Mul", rows, steps)
        model.add(lookup.graph, "Mul", [smoothed, factors], result)
