"""Adding the Q and DQ nodes of one operand, and keeping a row of the scale table for each.

an activation               input ─ Q ─ DQ ─ reader
with under 8 bits           input ─ Clip ─ Q ─ DQ ─ reader
a weight as a pair          float constant ─ Q ─ DQ ─ layer
a weight as levels          integer constant ─ DQ ─ layer
a weight in blocks          integer constant [K, N] ─ DQ ─ layer
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor
from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.scale import UNSIGNED_OFFSET, Scale
from onnxq.passes.solve import QuantizedWeight
from onnxq.storage.table import TableRow, numbers


class _Key(NamedTuple):
    """One way of quantizing one tensor."""

    tensor: Tensor
    quantization_id: int
    """The `id` of its `Scale` or `QuantizedWeight`. Readers share a quantizer if they are given the same object."""


@dataclass
class _Entry:
    """A row of the scale table, and the names of the nodes that read through its quantizer so far."""

    row: TableRow
    quantization: Scale | QuantizedWeight
    """Held so that Python does not give its `id` to another object."""
    consumers: dict[str, None] = field(default_factory=dict)


def q_finds_levels(weight: QuantizedWeight, values: Array) -> bool:
    """Whether a Q of the weight's own float values gives exactly its levels.

    A Q rounds to the nearest level, and saturates only at the ends of its type, which may be wider than the format.
    """
    return weight.is_nearest and weight.scale.method == "max" and weight.scale.covers(values)


class Writer:
    """Adds quantizers to a model. Each is made once for every graph that reads it: a target fuses only within one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._dequantized: dict[tuple[_Key, Graph], Tensor] = {}
        self._entries: dict[_Key, _Entry] = {}

    def activation(self, node: Node, index: int, scale: Scale) -> None:
        """Have a node read one of its inputs through a Q/DQ pair."""
        tensor = node.inputs[index]
        key = _Key(tensor, id(scale))
        if (key, node.graph) not in self._dequantized:
            self._dequantized[key, node.graph] = self._add_activation(node.graph, tensor, scale)
        self._record(node, key, scale)
        node.set_input(index, self._dequantized[key, node.graph])

    def weight(self, node: Node, index: int, weight: QuantizedWeight, *, as_pair: bool) -> None:
        """Have a node read a constant through a DQ. With `as_pair`, the constant stays float and gets a Q too."""
        tensor = node.inputs[index]
        key = _Key(tensor, id(weight))
        if weight.scale.granularity.block:
            self._dequantized[key, node.graph] = self._add_weight_in_blocks(node, tensor, weight)
        elif (key, node.graph) not in self._dequantized:
            add_weight = self._add_weight_as_pair if as_pair else self._add_weight_as_levels
            self._dequantized[key, node.graph] = add_weight(node.graph, tensor, weight)
        self._record(node, key, weight)
        node.set_input(index, self._dequantized[key, node.graph])

    def record_lookup(self, node: Node, table: Tensor, weight: QuantizedWeight) -> None:
        """Record that a Gather reads a table's levels with no DQ. A tied table joins the row of its layer."""
        known = (key for key in self._entries if key.quantization_id == id(weight))
        self._record(node, next(known, _Key(table, id(weight))), weight)

    def rows(self) -> list[TableRow]:
        """The scale table's rows for all that was written."""
        return [replace(entry.row, consumers=list(entry.consumers)) for entry in self._entries.values()]

    def _record(self, reader: Node, key: _Key, quantization: Scale | QuantizedWeight) -> None:
        if key not in self._entries:
            self._entries[key] = _Entry(_table_row(key.tensor, quantization), quantization)
        self._entries[key].consumers[reader.name] = None

    def _add_activation(self, graph: Graph, tensor: Tensor, scale: Scale) -> Tensor:
        if scale.format.bits >= 8:
            return self._add_pair(graph, tensor, tensor, scale)
        # A Q saturates only at the ends of its 8-bit type, so a narrower range needs a Clip.
        clipped = self._model.variable(f"{tensor.name}_clipped", FLOAT32, tensor.shape)
        ends = [np.asarray(end, np.float32) for end in scale.ends]
        self._model.add(graph, "Clip", [tensor, *ends], clipped)
        return self._add_pair(graph, tensor, clipped, scale)

    def _add_weight_as_pair(self, graph: Graph, tensor: Tensor, weight: QuantizedWeight) -> Tensor:
        if q_finds_levels(weight, tensor.values):
            return self._add_pair(graph, tensor, tensor, weight.scale)
        # Floats that lie exactly on the chosen levels make the Q find those.
        rounded = self._model.constant(f"{tensor.name}_rounded", weight.scale.dequantize(weight.levels))
        return self._add_pair(graph, tensor, rounded, weight.scale)

    def _add_weight_as_levels(self, graph: Graph, tensor: Tensor, weight: QuantizedWeight) -> Tensor:
        scale = weight.scale
        levels = self._model.constant(f"{tensor.name}_quantized", _as_stored(weight.levels, scale.format))
        step, zero_point = self._scale_constants(tensor, scale)
        return self._add_dequantizer(graph, tensor, [levels, step, zero_point], scale)

    def _add_weight_in_blocks(self, node: Node, tensor: Tensor, weight: QuantizedWeight) -> Tensor:
        """A DQ of [K, N] levels that this node alone reads. No other form fuses into the node's product."""
        scale = weight.scale
        is_transposed = node.attrs.pop("transB", 0)
        axes = (1, 0) if is_transposed else (0, 1)
        arrays = {"quantized": _as_stored(weight.levels, scale.format), "scale": scale.step}
        if scale.zero_point.any():
            arrays["zero_point"] = _as_stored(scale.zero_point, scale.format)
        operands = [
            self._model.constant(f"{tensor.name}_{role}", values.transpose(axes)) for role, values in arrays.items()
        ]
        result = self._model.variable(f"{tensor.name}_dequantized", FLOAT32, operands[0].shape)
        block = scale.granularity.block
        return self._model.add(node.graph, "DequantizeLinear", operands, result, axis=0, block_size=block)

    def _add_pair(self, graph: Graph, tensor: Tensor, values: Tensor, scale: Scale) -> Tensor:
        """A Q and a DQ of `values`. The new tensors are named and shaped after `tensor`."""
        step, zero_point = self._scale_constants(tensor, scale)
        levels = self._model.variable(f"{tensor.name}_quantized", zero_point.dtype, tensor.shape)
        self._model.add(graph, "QuantizeLinear", [values, step, zero_point], levels, **_axis_attribute(scale))
        return self._add_dequantizer(graph, tensor, [levels, step, zero_point], scale)

    def _add_dequantizer(self, graph: Graph, tensor: Tensor, operands: list[Tensor], scale: Scale) -> Tensor:
        result = self._model.variable(f"{tensor.name}_dequantized", FLOAT32, tensor.shape)
        return self._model.add(graph, "DequantizeLinear", operands, result, **_axis_attribute(scale))

    def _scale_constants(self, tensor: Tensor, scale: Scale) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, as a Q and a DQ read them."""
        zero_points = np.full(scale.step.shape, scale.zero_point)
        step = self._model.constant(f"{tensor.name}_scale", scale.step.astype(np.float32))
        zero_point = self._model.constant(f"{tensor.name}_zero_point", _as_stored(zero_points, scale.format))
        return step, zero_point


def _table_row(tensor: Tensor, quantization: Scale | QuantizedWeight) -> TableRow:
    name = tensor.origin or tensor.name
    if isinstance(quantization, Scale):
        return TableRow.of(name, "activation", quantization)
    row = TableRow.of(name, "weight", quantization.scale.as_stored, list(tensor.values.shape))
    if quantization.factors is not None:
        row = replace(row, factors=numbers(quantization.factors))
    return row


def _as_stored(levels: Array, number_format: NumberFormat) -> Array:
    """The levels in the type that the file holds. numpy has INT8, and ml_dtypes has INT4 and FP8."""
    if number_format.is_stored_unsigned:
        return (levels.astype(np.int16) + UNSIGNED_OFFSET).astype(np.uint8)
    dtype = getattr(ml_dtypes, number_format.dtype, number_format.dtype)
    return levels.astype(dtype, copy=False)


def _axis_attribute(scale: Scale) -> dict[str, int]:
    return {} if scale.axis is None else {"axis": scale.axis}
