"""Writing Q/DQ nodes. No other code does."""

import numpy as np

from onnxq.graph.ir import Model, Node
from onnxq.graph.layers import Layer
from onnxq.graph.linear import add_bias
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS
from onnxq.numerics.scale import Granularity, Scale
from onnxq.options.settings import Settings
from onnxq.passes.emit.embeddings import write_embeddings
from onnxq.passes.emit.integer_ops import write_integer_ops
from onnxq.passes.emit.writer import Writer, q_finds
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution, integer_bias
from onnxq.storage.metadata import record_corrections
from onnxq.storage.table import TableRow
from onnxq.targets import target_named


def emit(prepared: Model, plan: Plan, solution: Solution, settings: Settings) -> tuple[Model, list[TableRow]]:
    """A quantized copy of the model, and a row for each quantizer that was added."""
    model = prepared.copy()
    writer, nodes = Writer(model), model.nodes_by_name()
    corrections: dict[str, Array] = {}
    for layer in plan.quantized_layers(model):
        if layer.weight_index is None or not layer.has_float_weight:
            continue
        name, weight = layer.node.name, solution.weights[layer.node.name]
        as_pair = settings.weights == "pair" and not weight.scale.granularity.block
        if name in solution.bias_shifts:
            # Taking the Q nodes out undoes the input's rounding, and the weight's only where a Q does that too.
            undone = solution.bias_shifts if as_pair and q_finds(weight, layer.weight) else solution.input_shifts
            corrections |= {name: undone[name]} if name in undone and undone[name].any() else {}
            add_bias(model, layer, solution.bias_shifts[name])
        if target_named(settings.target).quantizes_bias and layer.data.name in solution.activations:
            _quantize_bias(writer, layer, weight.scale, solution.activations[layer.data.name])
        writer.weight(layer.node, layer.weight_index, weight, as_pair)
    for name, sites in plan.sites.items():
        for site in sites:
            writer.activation(nodes[site.node], site.index, solution.activations[name])
    if target_named(settings.target).quantizes_outputs:
        write_integer_ops(model, [node for name, node in nodes.items() if name not in plan.excluded], writer)
    write_embeddings(model, plan, solution, writer)
    record_corrections(model, corrections)
    model.tidy()
    order = {name: position for position, name in enumerate(nodes)}
    return model, sorted(writer.rows(), key=lambda row: (order.get(row.consumers[0], len(order)), row.kind))


def store_as_pair(model: Model, dequantizer: Node, values: Array) -> None:
    """Put a Q of `values` where a DQ reads stored integers."""
    stored = dequantizer.inputs[0]
    levels = model.variable(f"{stored.name}_levels", stored.dtype, stored.shape)
    operands = [model.constant(f"{stored.name}_float", values), *dequantizer.inputs[1:]]
    dequantizer.set_input(0, model.add(dequantizer.graph, "QuantizeLinear", operands, levels, **dequantizer.attrs))


def _quantize_bias(writer: Writer, layer: Layer, weight: Scale, data: Scale) -> None:
    if (bias := integer_bias(layer)) is not None and weight.format.dtype == "int8":
        granularity = Granularity(None if weight.axis is None else 0)
        scale = Scale(np.asarray(weight.step * data.step), INT32_BIAS, "product", granularity)
        writer.weight(layer.node, 2, QuantizedWeight(scale, scale.quantize(bias)), as_pair=False)
