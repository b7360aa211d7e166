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

_SUFFIX = "_integer_step"
_UINT8 = IntegerFormat("uint8", 0, 255)


def write_integer_ops(model: Model, nodes: Sequence[Node], writer: Writer) -> None:
    """Rewrite those of the nodes that stand between uint8 pairs."""
    for node in filter(_is_between_pairs, nodes):
        if is_spatial_mean(node):
            _turn_into(node, "GlobalAveragePool", node.inputs[:1])
        elif is_hard_gate(node):
            _write_gate(model, node, writer)
        elif (index := constant_operand(node)) is not None:
            values = node.inputs[index].values
            if node.op == "Div":
                node.op = "Mul"
                values = 1 / values
            _write_constant(model, node, index, values, writer)


def _is_between_pairs(node: Node) -> bool:
    """Whether the node's only activation comes from a DQ of uint8, and its only output goes to Qs alone."""
    activations = [tensor for tensor in node.inputs if not isinstance(tensor, Constant)]
    if len(activations) != 1 or len(node.outputs) != 1:
        return False
    producer = activations[0].producer
    if producer is None or producer.kind != "DequantizeLinear" or producer.inputs[0].dtype != np.uint8:
        return False

    result = node.outputs[0]
    reader = result.only_reader
    if reader is not None and reader.kind in ("Relu", "Clip"):  # onnxruntime merges these into the Q
        result = reader.outputs[0]
    if result.is_output or not result.readers:
        return False
    return all(reader.kind == "QuantizeLinear" for reader in result.readers)


def _write_gate(model: Model, node: Node, writer: Writer) -> None:
    """Write `Clip(slope * x + intercept, 0, 1)` as `Clip(x + intercept / slope, 0, 1 / slope) * slope`.

    HardSwish is `x` times that. The node itself becomes the last step, so that it keeps its name.
    """
    slope, intercept = gate_line(node)
    data = node.inputs[0]
    is_swish = node.op == "HardSwish"

    def add_step(op: str, operands: list[Tensor]) -> Node:
        result = model.variable(node.name + _SUFFIX, FLOAT32, data.shape)
        model.add(node.graph, op, operands, result)
        return result.inputs[0]

    shift = add_step("Add", [data])
    _write_constant(model, shift, 1, np.array(intercept / slope, np.float32), writer)

    ends = [model.constant(node.name + _SUFFIX, np.array(end, np.float32)) for end in (0, 1 / slope)]
    if slope == 1:
        _turn_into(node, "Clip", [shift.outputs[0], *ends])
        return
    clipped = add_step("Clip", [shift.outputs[0], *ends]).outputs[0]

    gate = add_step("Mul", [clipped]) if is_swish else _turn_into(node, "Mul", [clipped])
    writer.activation(gate, 0, _uint8_scale(1 / slope / _UINT8.high))
    _write_constant(model, gate, 1, np.array(slope, np.float32), writer)

    if is_swish:
        _turn_into(node, "Mul", [data, gate.outputs[0]])
        writer.activation(node, 1, _uint8_scale(1 / _UINT8.high))


def _turn_into(node: Node, op: str, operands: list[Tensor]) -> Node:
    """Make a node another op, with the same name and output."""
    node.op = op
    node.attrs = {}
    node.inputs = operands
    return node


def _write_constant(model: Model, node: Node, index: int, values: Array, writer: Writer) -> None:
    """Give a node a constant operand, stored as uint8 behind a DQ."""
    zero_point = 0 if values.max() > 0 else _UINT8.high
    scale = _uint8_scale(uint8_step(values), zero_point)
    node.set_input(index, model.constant(node.name + _SUFFIX, values))
    writer.weight(node, index, QuantizedWeight(scale, scale.quantize(values)), as_pair=False)


def _uint8_scale(step: float, zero_point: int = 0) -> Scale:
    return Scale(np.array(step, np.float32), _UINT8, "fixed", zero_point=np.array(zero_point, np.int32))
