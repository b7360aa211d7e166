"""Writing the Q/DQ nodes of a plan and its solution. No other code writes any.

Every target gets the weights' and the activations' quantizers, from `writer.py`. onnxruntime also gets int32 biases,
the forms of `integer_ops.py` and `folded_shifts.py`, and the INT8 tables of `embeddings.py`.
"""

import numpy as np

from onnxq.graph.ir import Model, Node
from onnxq.graph.layers import Layer
from onnxq.graph.linear import add_bias
from onnxq.graph.single_tokens import skip_unread_tokens
from onnxq.graph.spill import is_huge_model, spill_weights, spilled
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS
from onnxq.numerics.scale import Granularity, Scale
from onnxq.options.settings import Settings
from onnxq.passes.emit.embeddings import write_embeddings
from onnxq.passes.emit.folded_shifts import fold_shifts
from onnxq.passes.emit.integer_ops import write_integer_ops
from onnxq.passes.emit.writer import Writer, q_finds_levels
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution, integer_bias
from onnxq.storage.metadata import record_corrections
from onnxq.storage.table import TableRow
from onnxq.targets import target_named


def emit(prepared: Model, plan: Plan, solution: Solution, settings: Settings) -> tuple[Model, list[TableRow]]:
    """A quantized copy of the model, and a row of the scale table for each quantizer that was added."""
    is_huge = is_huge_model(prepared)
    if is_huge:
        _spill_levels(solution)
    model = prepared.copy()
    if target_named(settings.target).runs_node_by_node:
        skip_unread_tokens(model)
    nodes = model.nodes_by_name()
    writer = Writer(model)

    # By layer, as the model's edits rename some inputs.
    layers = plan.quantized_layers(prepared)
    input_scales = {layer.node.name: solution.activations.get(layer.data.name) for layer in layers}
    corrections: dict[str, Array] = {}
    for layer in plan.quantized_layers(model):
        if not layer.has_float_weight:
            continue
        correction = _correction_to_record(layer, solution, settings)
        if correction is not None and correction.any():
            corrections[layer.node.name] = correction
        _write_weight_and_bias(model, layer, input_scales[layer.node.name], solution, settings, writer)

    if target_named(settings.target).runs_node_by_node:
        fold_shifts(model, with_pairs={site.node for sites in plan.sites.values() for site in sites})

    for name, sites in plan.sites.items():
        for site in sites:
            writer.activation(nodes[site.node], site.index, solution.activations[name])

    if target_named(settings.target).quantizes_outputs:
        included = [node for name, node in nodes.items() if name not in plan.excluded]
        write_integer_ops(model, included, writer)
    write_embeddings(model, plan, solution, writer)
    record_corrections(model, corrections)
    model.tidy()
    if is_huge:
        spill_weights(model)
    return model, _in_graph_order(writer.rows(), list(nodes))


def _spill_levels(solution: Solution) -> None:
    """Several solutions are alive at once, beside a session that holds every weight as FP32."""
    weights = list({id(weight): weight for weight in solution.weights.values()}.values())
    for weight, levels in zip(weights, spilled([weight.levels for weight in weights]), strict=True):
        weight.levels = levels


def store_as_pair(model: Model, dequantizer: Node, values: Array) -> None:
    """Replace the stored integers that a DQ reads with a Q of the float `values`."""
    stored = dequantizer.inputs[0]
    levels = model.variable(f"{stored.name}_levels", stored.dtype, stored.shape)
    weight = model.constant(f"{stored.name}_float", values)
    model.add(dequantizer.graph, "QuantizeLinear", [weight, *dequantizer.inputs[1:]], levels, **dequantizer.attrs)
    dequantizer.set_input(0, levels)


def _write_weight_and_bias(
    model: Model, layer: Layer, input_scale: Scale | None, solution: Solution, settings: Settings, writer: Writer
) -> None:
    assert layer.weight_index is not None
    name = layer.node.name
    weight = solution.weights[name]
    if name in solution.bias_shifts:
        add_bias(model, layer, solution.bias_shifts[name])
    if target_named(settings.target).quantizes_bias and input_scale is not None:
        _write_integer_bias(layer, weight.scale, input_scale, writer)
    writer.weight(layer.node, layer.weight_index, weight, as_pair=_is_written_as_pair(weight, settings))


def _write_integer_bias(layer: Layer, weight_scale: Scale, input_scale: Scale, writer: Writer) -> None:
    """An integer kernel adds the bias to its int32 sums, so the bias has their scale: the product of the other two."""
    bias = integer_bias(layer)
    if bias is None or weight_scale.format.dtype != "int8":
        return
    granularity = Granularity(axis=None if weight_scale.axis is None else 0)
    scale = Scale(np.asarray(weight_scale.step * input_scale.step), INT32_BIAS, "product", granularity)
    writer.weight(layer.node, 2, QuantizedWeight(scale, scale.quantize(bias)), as_pair=False)


def _is_written_as_pair(weight: QuantizedWeight, settings: Settings) -> bool:
    """Whether a weight is stored as floats before a Q and a DQ. Otherwise it is stored as levels before a DQ."""
    return settings.weights == "pair" and not weight.scale.granularity.block


def _correction_to_record(layer: Layer, solution: Solution, settings: Settings) -> Array | None:
    """The part of a layer's bias correction that must be taken back if the Q/DQ nodes are stripped.

    Stripping always undoes the rounding of the input. It undoes that of the weight only if the file holds the weight's
    own float values.
    """
    name = layer.node.name
    if name not in solution.bias_shifts:
        return None
    weight = solution.weights[name]
    if _is_written_as_pair(weight, settings) and q_finds_levels(weight, layer.weight):
        return solution.bias_shifts[name]
    return solution.input_shifts.get(name)


def _in_graph_order(rows: list[TableRow], node_names: list[str]) -> list[TableRow]:
    """The rows by the position of their first reader. Those of nodes that `emit` added come last."""
    position_of = {name: position for position, name in enumerate(node_names)}
    last = len(position_of)
    return sorted(rows, key=lambda row: (position_of.get(row.consumers[0], last), row.kind))
