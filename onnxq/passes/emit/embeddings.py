"""Storing embedding tables as INT8, with a scale for each row.

    ids ─┬─ Gather (levels) ─ Cast ─ Mul ─ Mul (the smoothing of the columns, undone)
         └─ Gather (scales) ─────────┘

Only the rows that are looked up become floats. Behind a DQ, onnxruntime would expand the whole table in every run.
"""

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import inner_axis
from onnxq.numerics.arrays import Array
from onnxq.passes.emit.writer import Writer
from onnxq.passes.plan import Plan
from onnxq.passes.solve import Solution


def write_embeddings(model: Model, plan: Plan, solution: Solution, writer: Writer) -> None:
    """Rewrite the plan's lookups. A table that is tied to an INT8 layer is stored once, with that layer's levels."""
    nodes, quantized = model.nodes_by_name(), {layer.name for layer in plan.layers if layer.is_quantized}
    stored: dict[object, tuple[Tensor, Tensor]] = {}
    for name in plan.embeddings:
        node, table, tie = nodes[name], nodes[name].inputs[0], solution.ties.get(name)
        layer = nodes[tie.layer] if tie is not None and tie.layer in quantized else None
        weight = solution.weights[name if layer is None else layer.name]
        if (key := layer or table) not in stored:
            levels = (
                model.constant(f"{table.name}_quantized", weight.levels) if layer is None else _rows_of(model, layer)
            )
            steps = np.broadcast_to(weight.scale.step, len(table.values)).astype(np.float32)[:, None]
            stored[key] = levels, model.constant(f"{table.name}_scale", steps)
        writer.note(node, table, weight)
        _look_up(model, node, *stored[key], weight.factors if tie is None or layer is None else tie.factors)


def _rows_of(model: Model, layer: Node) -> Tensor:
    """A layer's levels, stored with a row for each token. onnxruntime folds the Transpose when it loads the model."""
    dequantizer = layer.inputs[1].inputs[0]
    levels = dequantizer.inputs[0]
    if inner_axis(layer, 1) == -1:
        return levels
    rows = Constant(levels.name, np.ascontiguousarray(levels.values.T))
    transposed = model.variable(f"{levels.name}_transposed", levels.dtype, levels.shape)
    dequantizer.set_input(0, model.add(dequantizer.graph, "Transpose", [rows], transposed, perm=[1, 0]))
    return rows


def _look_up(model: Model, node: Node, levels: Tensor, steps: Tensor, factors: Array | None) -> None:
    result = node.outputs[0]

    def add(op: str, *operands: Tensor, **attrs: object) -> Tensor:
        return model.add(node.graph, op, operands, model.variable(f"{result.name}_{op.lower()}", FLOAT32), **attrs)

    node.set_input(0, levels)
    node.outputs[0] = model.variable(f"{result.name}_quantized", levels.dtype, result.shape)
    rows, scales = add("Cast", node.outputs[0], to=TensorProto.FLOAT), add("Gather", steps, node.inputs[1])
    if factors is None or (factors == 1).all():
        model.add(node.graph, "Mul", [rows, scales], result)
    else:
        model.add(node.graph, "Mul", [add("Mul", rows, scales), factors], result)
