"""Adding the Q and DQ nodes of one operand, and keeping a table row for each."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor
from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.scale import Scale
from onnxq.passes.solve import QuantizedWeight
from onnxq.storage.table import TableRow, numbers

_Key = tuple[Tensor, int, Graph]


def q_finds(weight: QuantizedWeight, values: Array) -> bool:
    """Whether a Q finds a weight's levels from its own values. A Q saturates only at the ends of its type."""
    return weight.is_nearest and weight.scale.method == "max" and weight.scale.covers(values)


class Writer:
    """Makes each quantizer once for every graph that reads it: a target fuses only within one graph."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._made: dict[_Key, Tensor] = {}
        self._rows: dict[tuple[Tensor, int], tuple[TableRow, dict[str, None], object]] = {}

    def activation(self, node: Node, index: int, scale: Scale) -> None:
        tensor = values = node.inputs[index]
        key = (tensor, id(scale), node.graph)
        if key not in self._made:
            if scale.format.bits < 8:  # Q saturates only at the ends of its type
                clipped = self._model.variable(f"{tensor.name}_clipped", FLOAT32, tensor.shape)
                ends = [np.asarray(end, np.float32) for end in scale.ends]
                values = self._model.add(node.graph, "Clip", [tensor, *ends], clipped)
            self._made[key] = self._pair(node.graph, tensor, values, scale)
        self._connect(node, index, key, "activation", scale, scale)

    def weight(self, node: Node, index: int, weight: QuantizedWeight, as_pair: bool) -> None:
        tensor, scale = node.inputs[index], weight.scale
        key = (tensor, id(weight), node.graph)
        if scale.granularity.block:
            self._made[key] = self._in_blocks(node, tensor, weight)
        elif key not in self._made:
            if not as_pair:
                levels = self._model.constant(f"{tensor.name}_quantized", _stored(weight.levels, scale.format))
                self._made[key] = self._dequantize(node.graph, tensor, levels, self._operands(tensor, scale), scale)
            elif q_finds(weight, tensor.values):
                self._made[key] = self._pair(node.graph, tensor, tensor, scale)
            else:
                rounded = self._model.constant(f"{tensor.name}_rounded", scale.dequantize(weight.levels))
                self._made[key] = self._pair(node.graph, tensor, rounded, scale)
        self._connect(node, index, key, "weight", scale, weight)

    def note(self, node: Node, tensor: Tensor, weight: QuantizedWeight) -> None:
        """Record that a node reads a weight's levels with no DQ: in the row of a layer that has them, if one does."""
        tensor = next((known for known, identity in self._rows if identity == id(weight)), tensor)
        self._record(node, tensor, "weight", weight.scale, weight)

    def rows(self) -> list[TableRow]:
        return [replace(row, consumers=list(consumers)) for row, consumers, _ in self._rows.values()]

    def _connect(self, node: Node, index: int, key: _Key, kind: str, scale: Scale, identified: object) -> None:
        self._record(node, key[0], kind, scale, identified)
        node.set_input(index, self._made[key])

    def _record(self, node: Node, tensor: Tensor, kind: str, scale: Scale, identified: object) -> None:
        if (key := (tensor, id(identified))) not in self._rows:  # holding `identified` keeps its id from being reused
            shape = list(tensor.values.shape) if kind == "weight" else None
            row = TableRow.of(tensor.origin or tensor.name, kind, scale, shape)
            if isinstance(identified, QuantizedWeight) and identified.factors is not None:
                row = replace(row, factors=numbers(identified.factors))
            self._rows[key] = (row, {}, identified)
        self._rows[key][1][node.name] = None

    def _in_blocks(self, node: Node, tensor: Tensor, weight: QuantizedWeight) -> Tensor:
        """A DQ of [K, N] levels that this node alone reads, as no other form fuses into its product."""
        scale, order = weight.scale, (1, 0) if node.attrs.pop("transB", 0) else (0, 1)
        named = {"quantized": _stored(weight.levels, scale.format), "scale": scale.step}
        named |= {"zero_point": _stored(scale.zero_point, scale.format)} if scale.zero_point.any() else {}
        operands = [self._model.constant(f"{tensor.name}_{role}", x.transpose(order)) for role, x in named.items()]
        result = self._model.variable(f"{tensor.name}_dequantized", FLOAT32, operands[0].shape)
        block = scale.granularity.block
        return self._model.add(node.graph, "DequantizeLinear", operands, result, axis=0, block_size=block)

    def _pair(self, graph: Graph, tensor: Tensor, values: Tensor, scale: Scale) -> Tensor:
        operands = self._operands(tensor, scale)
        levels = self._model.variable(f"{tensor.name}_quantized", operands[1].dtype, tensor.shape)
        self._model.add(graph, "QuantizeLinear", [values, *operands], levels, **_axis(scale))
        return self._dequantize(graph, tensor, levels, operands, scale)

    def _dequantize(self, graph: Graph, tensor: Tensor, levels: Tensor, operands: list[Tensor], scale: Scale) -> Tensor:
        result = self._model.variable(f"{tensor.name}_dequantized", FLOAT32, tensor.shape)
        return self._model.add(graph, "DequantizeLinear", [levels, *operands], result, **_axis(scale))

    def _operands(self, tensor: Tensor, scale: Scale) -> list[Tensor]:
        zero_point = _stored(np.full(scale.step.shape, scale.zero_point), scale.format)
        named = {"scale": scale.step.astype(np.float32), "zero_point": zero_point}
        return [self._model.constant(f"{tensor.name}_{role}", values) for role, values in named.items()]


def _stored(levels: Array, number_format: NumberFormat) -> Array:
    return levels.astype(getattr(ml_dtypes, number_format.dtype, number_format.dtype), copy=False)


def _axis(scale: Scale) -> dict[str, int]:
    return {} if scale.axis is None else {"axis": scale.axis}
