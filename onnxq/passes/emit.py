"""Writing Q/DQ nodes. No other code does."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from onnxq.formats.metadata import record_corrections
from onnxq.formats.table import TableRow
from onnxq.graph.ir import FLOAT32, Graph, Model, Node, Tensor
from onnxq.graph.layers import Layer
from onnxq.graph.linear import add_bias
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.scale import Granularity, Scale
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution, integer_bias
from onnxq.recipe import Recipe
from onnxq.targets import target_named

_Key = tuple[Tensor, int, Graph]


def emit(prepared: Model, plan: Plan, solution: Solution, recipe: Recipe) -> tuple[Model, list[TableRow]]:
    """A quantized copy of the model, and a row for each quantizer that was added."""
    model = prepared.copy()
    writer, nodes = _Writer(model), model.nodes_by_name()
    corrections: dict[str, Array] = {}
    for layer in plan.int8_layers(model):
        if layer.weight_index is None or not layer.has_float_weight:
            continue
        name, as_pair = layer.node.name, recipe.weights == "pair"
        weight = solution.weights[name]
        if name in solution.bias_shifts:
            # Taking the Q nodes out undoes the input's rounding, and the weight's only where a Q does that too.
            undone = solution.bias_shifts if as_pair and _q_finds(weight, layer.weight) else solution.input_shifts
            corrections |= {name: undone[name]} if name in undone and undone[name].any() else {}
            add_bias(model, layer, solution.bias_shifts[name])
        if target_named(recipe.target).quantizes_bias and layer.data.name in solution.activations:
            _quantize_bias(writer, layer, weight.scale, solution.activations[layer.data.name])
        writer.weight(layer.node, layer.weight_index, weight, as_pair)
    for name, sites in plan.sites.items():
        for site in sites:
            writer.activation(nodes[site.node], site.index, solution.activations[name])
    record_corrections(model, corrections)
    model.tidy()
    order = {name: position for position, name in enumerate(nodes)}
    return model, sorted(writer.rows(), key=lambda row: (order[row.consumers[0]], row.kind))


def store_as_pair(model: Model, dequantizer: Node, values: Array) -> None:
    """Put a Q of `values` where a DQ reads stored integers."""
    stored = dequantizer.inputs[0]
    levels = model.variable(f"{stored.name}_levels", stored.dtype, stored.shape)
    operands = [model.constant(f"{stored.name}_float", values), *dequantizer.inputs[1:]]
    dequantizer.set_input(0, model.add(dequantizer.graph, "QuantizeLinear", operands, levels, **dequantizer.attrs))


def _q_finds(weight: QuantizedWeight, values: Array) -> bool:
    """Whether a Q finds a weight's levels from its own values. A Q saturates only at the ends of its type."""
    return weight.is_nearest and weight.scale.method == "max" and weight.scale.covers(values)


def _quantize_bias(writer: "_Writer", layer: Layer, weight: Scale, data: Scale) -> None:
    if (bias := integer_bias(layer)) is not None and weight.format.dtype == "int8":
        granularity = Granularity(None if weight.axis is None else 0)
        scale = Scale(np.asarray(weight.step * data.step), INT32_BIAS, "product", granularity)
        writer.weight(layer.node, 2, QuantizedWeight(scale, scale.quantize(bias)), as_pair=False)


class _Writer:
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
        if key not in self._made:
            if not as_pair:
                levels = self._model.constant(f"{tensor.name}_quantized", _stored(weight.levels, scale.format))
                self._made[key] = self._dequantize(node.graph, tensor, levels, self._operands(tensor, scale), scale)
            elif _q_finds(weight, tensor.values):
                self._made[key] = self._pair(node.graph, tensor, tensor, scale)
            else:
                rounded = self._model.constant(f"{tensor.name}_rounded", scale.dequantize(weight.levels))
                self._made[key] = self._pair(node.graph, tensor, rounded, scale)
        self._connect(node, index, key, "weight", scale, weight)

    def rows(self) -> list[TableRow]:
        return [replace(row, consumers=list(consumers)) for row, consumers, _ in self._rows.values()]

    def _connect(self, node: Node, index: int, key: _Key, kind: str, scale: Scale, identified: object) -> None:
        tensor = key[0]
        if key[:2] not in self._rows:  # holding `identified` keeps its id from being used again
            shape = list(tensor.values.shape) if kind == "weight" else None
            self._rows[key[:2]] = (TableRow.of(tensor.origin or tensor.name, kind, scale, shape), {}, identified)
        self._rows[key[:2]][1][node.name] = None
        node.set_input(index, self._made[key])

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
    kind = getattr(onnx.TensorProto, number_format.dtype.upper())
    return levels.astype(helper.tensor_dtype_to_np_dtype(kind), copy=False)


def _axis(scale: Scale) -> dict[str, int]:
    return {} if scale.axis is None else {"axis": scale.axis}
