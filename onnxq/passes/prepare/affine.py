"""Folding an affine op into the Conv, ConvTranspose or Gemm before it.

The ops are BatchNormalization, and an Add, Sub, Mul or Div by one constant for each channel.

With a weight scale per channel this changes no integer of the weight. With one scale in all, folding a factor would
spread the channels' ranges apart and cost precision, so only shifts are folded there.
"""

from dataclasses import dataclass

import numpy as np

from onnxq.graph.ir import Model, Node
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.linear import add_bias, channel_axis, channel_counts, is_linear_map, per_channel, scale_outputs
from onnxq.numerics.arrays import Array
from onnxq.options.settings import Settings
from onnxq.passes.rewiring import remove_keeping_output


@dataclass(frozen=True)
class _Affine:
    """What a node multiplies each channel by, and then adds to it."""

    factor: Array | None = None
    shift: Array | None = None

    @property
    def is_finite(self) -> bool:
        return all(values is None or np.isfinite(values).all() for values in (self.factor, self.shift))


def fold_affine_ops(model: Model, settings: Settings) -> None:
    """Fold the factors and shifts that follow each layer into it, in place."""
    for layer in layers_of(model):
        if layer.node.op != "MatMul" and is_linear_map(layer):
            _fold_into(model, layer, settings)


def _fold_into(model: Model, layer: Layer, settings: Settings) -> None:
    """Fold the nodes after a layer one by one, as long as each is affine."""
    while True:
        reader = layer.node.outputs[0].only_reader
        if reader is None or reader.graph is not layer.node.graph:
            return
        affine = _as_affine(reader, layer)
        if affine is None or not affine.is_finite:
            return
        if affine.factor is not None:
            if not _has_scale_per_channel(layer, settings):
                return
            scale_outputs(model, layer, affine.factor)
        if affine.shift is not None:
            add_bias(model, layer, affine.shift)
        _take_place_of(layer.node, reader)


def _has_scale_per_channel(layer: Layer, settings: Settings) -> bool:
    if settings.per_tensor_weights:
        return False
    return settings.formats[0].weight_axis(layer, layer.weight.ndim) is not None


def _take_place_of(node: Node, reader: Node) -> None:
    """Remove the reader. The node gets its output, and answers to its names in exclusions."""
    node.aliases += reader.aliases
    remove_keeping_output(reader, node.outputs[0])


def _as_affine(node: Node, layer: Layer) -> _Affine | None:
    """What a node that reads a layer's output does to each channel, or None if that is not affine."""
    if node.kind == "BatchNormalization":
        return _batch_norm_as_affine(node, layer)
    output = layer.node.outputs[0]
    if node.kind in ("Add", "Mul") or (node.kind in ("Sub", "Div") and node.inputs[0] is output):
        return _arithmetic_as_affine(node, layer)
    return None


def _batch_norm_as_affine(node: Node, layer: Layer) -> _Affine | None:
    if len(node.outputs) != 1 or node.attrs.get("training_mode"):
        return None
    _, channels = channel_counts(layer)
    parameters = [per_channel(tensor, -1, channels) for tensor in node.inputs[1:]]
    constants = [values for values in parameters if values is not None]
    if len(constants) != 4:
        return None
    gain, offset, mean, variance = constants
    with np.errstate(all="ignore"):
        factor = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _Affine(factor, shift=offset - mean * factor)


def _arithmetic_as_affine(node: Node, layer: Layer) -> _Affine | None:
    axis = channel_axis(layer)  # counted from the end
    output_rank = 1 - axis
    _, channels = channel_counts(layer)
    operand = node.other_input(layer.node.outputs[0])
    values = per_channel(operand, axis, channels)
    if values is None or operand.values.ndim > output_rank:
        return None
    if node.op == "Add":
        return _Affine(shift=values)
    if node.op == "Sub":
        return _Affine(shift=-values)
    if node.op == "Mul":
        return _Affine(factor=values)
    with np.errstate(all="ignore"):
        return _Affine(factor=1 / values)
