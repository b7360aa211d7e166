"""Folding BatchNormalization, and a Mul or Add by one constant per channel, into the layer before it.

With a weight scale per channel this changes no integer of the weight. With one scale in all, folding a factor would
spread the channels' ranges apart and cost precision, so only shifts are folded there.
"""

import numpy as np

from onnxq.graph.ir import Model, Node, redirect
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.linear import add_bias, channel_axis, channel_counts, is_linear_map, per_channel, scale_outputs
from onnxq.numerics.arrays import Array
from onnxq.options.settings import Settings


def fold_affine_ops(model: Model, settings: Settings) -> None:
    """Fold the factors and shifts that follow a Conv, ConvTranspose or Gemm into it."""
    for layer in layers_of(model):
        node = layer.node
        if node.op == "MatMul" or not is_linear_map(layer):
            continue
        while (reader := node.outputs[0].only_reader) and reader.graph is node.graph:
            factor, shift = _as_affine(reader, layer)
            if factor is None and shift is None:
                break
            if factor is not None:
                if settings.per_tensor_weights or settings.formats[0].weight_axis(layer, layer.weight.ndim) is None:
                    break
                scale_outputs(model, layer, factor)
            if shift is not None:
                add_bias(model, layer, shift)
            inner, result = node.outputs[0], reader.outputs[0]
            node.aliases += reader.aliases
            reader.detach()
            redirect(inner, result)
            node.outputs[0] = result


def _as_affine(node: Node, layer: Layer) -> tuple[Array | None, Array | None]:
    """What a node multiplies each channel by, then adds to it."""
    source, axis, channels = layer.node.outputs[0], channel_axis(layer), channel_counts(layer)[1]
    factor = shift = None
    if node.kind == "BatchNormalization" and len(node.outputs) == 1 and not node.attrs.get("training_mode"):
        given = [per_channel(tensor, -1, channels) for tensor in node.inputs[1:]]
        known = [values for values in given if values is not None]
        if len(known) == 4:
            gain, offset, mean, variance = known
            with np.errstate(all="ignore"):
                factor = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
                shift = offset - mean * factor
    elif node.kind in ("Add", "Mul") or (node.kind in ("Sub", "Div") and node.inputs[0] is source):
        operand = node.other_input(source)
        values = per_channel(operand, axis, channels)
        if values is not None and operand.values.ndim <= 1 - axis:
            with np.errstate(all="ignore"):
                factor = {"Mul": values, "Div": 1 / values}.get(node.op)
            shift = {"Add": values, "Sub": -values}.get(node.op)
    if all(values is None or np.isfinite(values).all() for values in (factor, shift)):
        return factor, shift
    return None, None
