"""Writing the ops between two pairs in the forms that onnxruntime runs on integers.

Left as they are, each would cost a DQ, a float op and a Q.

- A ReduceMean over the spatial axes becomes a GlobalAveragePool.
- The constant of an Add or a Mul goes behind a DQ, and a Div by one becomes a Mul.
- HardSigmoid becomes `Clip(x + 3, 0, 6) * (1 / 6)`, where the Q does the clipping. HardSwish is `x` times that.
"""

from collections.abc import Sequence

import numpy as np

from onnxq.graph.gating import gate_line, is_hard_gate
from onnxq.graph.integer_forms import constant_operand, is_spatial_mean, uint8_step
from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import IntegerFormat
from onnxq.numerics.scale import Scale
from onnxq.passes.emit.writer import Writer
from onnxq.passes.solve import QuantizedWeight

_INNER = "_integer_step"
_UINT8 = IntegerFormat("uint8", 0, 255)


def write_integer_ops(model: Model, nodes: Sequence[Node], writer: Writer) -> None:
    """Rewrite those of the nodes that stand between uint8 pairs."""
    for node in filter(_is_between_pairs, nodes):
        if is_spatial_mean(node):
            node.op, node.attrs = "GlobalAveragePool", {}
            node.inputs = node.inputs[:1]
        elif is_hard_gate(node):
            _write_gate(model, node, writer)
        elif (index := constant_operand(node)) is not None:
            values = node.inputs[index].values
            node.op, values = ("Mul", 1 / values) if node.op == "Div" else (node.op, values)
            _write_constant(model, node, index, values, writer)


def _is_between_pairs(node: Node) -> bool:
    makers = [tensor.producer for tensor in node.inputs if not isinstance(tensor, Constant)]
    if len(makers) != 1 or makers[0] is None or makers[0].kind != "DequantizeLinear" or len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    if (reader := result.only_reader) and reader.kind in ("Relu", "Clip"):
        result = reader.outputs[0]
    is_quantized = bool(result.readers) and all(reader.kind == "QuantizeLinear" for reader in result.readers)
    return is_quantized and not result.is_output and makers[0].inputs[0].dtype == np.uint8


def _write_gate(model: Model, node: Node, writer: Writer) -> None:
    """The node itself becomes the last step, so that it keeps its name."""
    (slope, intercept), data, is_swish = gate_line(node), node.inputs[0], node.op == "HardSwish"

    def step(op: str, operands: list[Tensor], is_last: bool) -> Node:
        if is_last:
            node.op, node.attrs, node.inputs = op, {}, operands
            return node
        result = model.variable(node.name + _INNER, FLOAT32, data.shape)
        return model.add(node.graph, op, operands, result).inputs[0]

    add = step("Add", [data], False)
    _write_constant(model, add, 1, np.array(intercept / slope, np.float32), writer)
    ends = [model.constant(node.name + _INNER, np.array(end, np.float32)) for end in (0, 1 / slope)]
    clip = step("Clip", [add.outputs[0], *ends], is_last=slope == 1)
    if clip is node:
        return
    gate = step("Mul", [clip.outputs[0]], is_last=not is_swish)
    writer.activation(gate, 0, _scale(1 / slope / _UINT8.high))
    _write_constant(model, gate, 1, np.array(slope, np.float32), writer)
    if is_swish:
        writer.activation(step("Mul", [data, gate.outputs[0]], True), 1, _scale(1 / _UINT8.high))


def _write_constant(model: Model, node: Node, index: int, values: Array, writer: Writer) -> None:
    scale = _scale(uint8_step(values), 0 if values.max() > 0 else _UINT8.high)
    node.set_input(index, model.constant(node.name + _INNER, values))
    writer.weight(node, index, QuantizedWeight(scale, scale.quantize(values)), as_pair=False)


def _scale(step: float, zero_point: int = 0) -> Scale:
    return Scale(np.array(step, np.float32), _UINT8, "fixed", zero_point=np.array(zero_point, np.int32))
