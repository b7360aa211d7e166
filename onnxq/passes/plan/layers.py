"""Deciding which layers are quantized.

A layer stays float, with the first of these reasons that holds:

1. The user excluded it.
2. An earlier stage left it in float, as a search for accuracy does.
3. Its format or its operands rule it out.
4. It would be no faster, or it reads a waveform.
5. A tensor that it needs quantized can have no scale.
6. Its fused kernel needs another layer, which is float or in another format.

4 and 6 do not hold for a layer that the user included, or that the source quantizes in part.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Node
from onnxq.graph.layers import COMPUTE_OPS, CONVOLUTIONS, LAYER_OPS, Layer, as_layer
from onnxq.graph.quantizers import dequantizer_of
from onnxq.graph.rotation import is_rotation
from onnxq.graph.taps import can_tap
from onnxq.numerics.arrays import largest_magnitude
from onnxq.options.settings import Settings
from onnxq.passes.plan.constraints import Constraints
from onnxq.passes.plan.mixtures import Formats
from onnxq.passes.plan.selection import UserChoices
from onnxq.passes.plan.types import PlannedLayer
from onnxq.passes.plan.waveform_front import WAVEFORM_FRONT, waveform_front
from onnxq.targets import target_named
from onnxq.targets.formats.base import LayerFormat
from onnxq.targets.formats.fp16 import LEFT_FOR_FP16


def choose_layers(
    nodes: Sequence[Node], formats: Formats, constraints: Constraints, settings: Settings
) -> tuple[list[PlannedLayer], list[Layer]]:
    """The decision for every compute node, and the layers that need new quantizers."""
    front = waveform_front(nodes)
    planned = []
    to_quantize = []
    for node in nodes:
        if is_rotation(node):
            continue
        if node.kind in LAYER_OPS:
            layer = as_layer(node)
            decision = _plan_layer(layer, formats[node], constraints, reads_waveform=node in front)
            planned.append(decision)
            if decision.is_quantized and not _is_quantized_in_source(layer, formats[node]):
                to_quantize.append(layer)
        elif node.kind in COMPUTE_OPS:
            planned.append(_plan_other_compute(node, constraints.choices, settings))

    unfused = _missing_fusion_partners(to_quantize, planned, formats, constraints.choices)
    for index, decision in enumerate(planned):
        if decision.name in unfused:
            planned[index] = replace(decision, float_reason=unfused[decision.name])
    return planned, [layer for layer in to_quantize if layer.node.name not in unfused]


def _plan_layer(
    layer: Layer, layer_format: LayerFormat, constraints: Constraints, *, reads_waveform: bool
) -> PlannedLayer:
    is_given = any(_quantized_operands(layer))
    if _is_quantized_in_source(layer, layer_format):
        reason = None
    else:
        is_forced = is_given or constraints.choices.includes(layer.node)
        reason = _float_reason(layer, layer_format, constraints, is_forced=is_forced)
        is_wanted = is_forced or layer.node.name in constraints.quantized_before
        if reason is None and reads_waveform and not is_wanted:
            reason = WAVEFORM_FRONT
    return PlannedLayer(
        name=layer.node.name,
        op=layer.node.op,
        weighted=layer.weight_index is not None,
        format=layer_format.name,
        float_reason=reason,
        given=is_given,
    )


def _plan_other_compute(node: Node, choices: UserChoices, settings: Settings) -> PlannedLayer:
    """An op such as LSTM, which has multiply-adds but is never quantized."""
    format_name = choices.formats.get(node, settings.format)
    if target_named(settings.target).formats[format_name].quantizes_weights:
        reason = f"the target has no {format_name.upper()} {node.op}"
    else:
        reason = LEFT_FOR_FP16
    return PlannedLayer(node.name, node.op, weighted=False, format=format_name, float_reason=reason)


def _quantized_operands(layer: Layer) -> list[bool]:
    """For each of the two operands, whether the source already quantizes it."""
    return [dequantizer_of(tensor) is not None for tensor in layer.node.inputs[:2]]


def _is_quantized_in_source(layer: Layer, layer_format: LayerFormat) -> bool:
    """Whether the layer already has all the quantizers that its format needs."""
    quantized = _quantized_operands(layer)
    return all(quantized) if layer_format.quantizes_activations else any(quantized)


def _float_reason(layer: Layer, layer_format: LayerFormat, constraints: Constraints, *, is_forced: bool) -> str | None:
    """Why a layer stays float, or None if it is quantized. A forced layer is quantized even where that is slow."""
    node = layer.node
    if constraints.choices.excludes(node):
        return "excluded"
    if node.name in constraints.kept_float:
        return constraints.kept_float[node.name]
    if node.name not in constraints.quantized_before:
        reason = layer_format.why_impossible(layer) or _why_impossible(layer)
        if not reason and not is_forced:
            reason = layer_format.why_slow(layer)
        if reason:
            return reason

    needing_scales = [reader.inputs[index] for reader, index in layer_format.entry_sites(layer)]
    output = None if is_forced else layer_format.quantized_output(layer)
    if output is not None:
        if output.is_output:
            return "its integer kernel would quantize an output"
        needing_scales.append(output)
    for tensor in needing_scales:
        if tensor.name in constraints.unusable:
            return constraints.unusable[tensor.name]
    return None


def _why_impossible(layer: Layer) -> str | None:
    """Why a layer cannot be quantized in any format."""
    node = layer.node
    operands = node.inputs[:2]
    types = {tensor.dtype for tensor in operands if tensor.dtype is not None}
    if not types:
        return "its type is not known"
    if types != {FLOAT32}:
        return f"it computes in {types.pop()}"
    if any(not isinstance(tensor, Constant) and tensor.sparse is not None for tensor in operands):
        return "its weight is sparse"
    if any(isinstance(operands[index], Constant) for index in layer.data_indices):
        return "its input is a constant"
    if layer.weight_index is None and node.op in CONVOLUTIONS:
        return "its weight is computed at run time"
    if layer.has_float_weight and not (layer.weight.size and np.isfinite(largest_magnitude(layer.weight))):
        return "its weight is empty or not finite"
    if not can_tap(node.graph):
        return "its values cannot be observed inside this control flow"
    return None


def _missing_fusion_partners(
    layers: Sequence[Layer], planned: Sequence[PlannedLayer], formats: Formats, choices: UserChoices
) -> dict[str, str]:
    """The layers whose fused kernel needs another layer that is not in their format, each with the reason."""
    given = {decision.name for decision in planned if decision.given}
    in_float = {decision.name for decision in planned if not decision.is_quantized}
    reasons = {}
    for layer in layers:
        if layer.node.name in given or choices.includes(layer.node):
            continue
        layer_format = formats[layer.node]
        partners, reason = layer_format.fused_with(layer)
        if any(partner.name in in_float or formats[partner] is not layer_format for partner in partners):
            reasons[layer.node.name] = reason
    return reasons
