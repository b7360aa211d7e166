"""Choosing the scales of each layer's weight, and rounding it to the nearest levels."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS
from onnxq.numerics.scale import OperandSpec, Scale
from onnxq.numerics.weight_ranges import choose_weight_scale
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan
from onnxq.passes.solve.storage import storable
from onnxq.passes.solve.types import FrozenScales, QuantizedWeight
from onnxq.targets import target_named


def nearest_weights(
    model: Model, plan: Plan, activations: Mapping[str, Scale], settings: Settings, frozen: FrozenScales
) -> dict[str, QuantizedWeight]:
    """Each layer's weight rounded to its nearest levels. Layers with the same weight and scales share the levels."""
    weights: dict[str, QuantizedWeight] = {}
    shared: dict[Hashable, QuantizedWeight] = {}
    for layer in plan.quantized_layers(model):
        if not layer.has_float_weight:
            continue
        name = layer.node.name
        scale = frozen.weights.get(name)
        if scale is None:
            scale = _weight_scale(layer, activations.get(layer.data.name), plan.weights[name], settings)
        key = _sharing_key(layer, scale)
        if key not in shared:
            shared[key] = QuantizedWeight(scale, scale.quantize(layer.weight))
        weights[name] = shared[key]
    return weights


def _sharing_key(layer: Layer, scale: Scale) -> Hashable:
    """Equal for two layers whose levels would be the same."""
    return layer.weight_tensor.name, scale.granularity, scale.format, scale.step.tobytes(), scale.zero_point.tobytes()


def _weight_scale(layer: Layer, input_scale: Scale | None, spec: OperandSpec, settings: Settings) -> Scale:
    scale = choose_weight_scale(layer.weight, spec, settings.weight_scale)
    has_integer_bias = target_named(settings.target).quantizes_bias and spec.granularity.block is None
    if has_integer_bias and input_scale is not None:
        scale = _widened_for_bias(scale, layer, input_scale)
    return storable(scale, settings)


def _widened_for_bias(scale: Scale, layer: Layer, input_scale: Scale) -> Scale:
    """The weight's scale, with steps large enough that the bias takes at most half of int32's range.

    The bias's step is the input's times the weight's, so a tiny filter with a large bias would overflow.
    """
    bias = integer_bias(layer)
    if bias is None:
        return scale
    least_steps = np.abs(bias) / (float(input_scale.step) * INT32_BIAS.high / 2)
    if scale.axis is None:
        least_steps = least_steps.max()
    steps = np.maximum(scale.step, least_steps)
    return replace(scale, step=np.asarray(steps, np.float32))


def integer_bias(layer: Layer) -> Array | None:
    """The bias as one value per output channel, or None if there is none that an integer kernel can take."""
    node = layer.node
    bias = node.constant(2)
    if bias is None or layer.weight_index != 1 or node.op == "ConvTranspose":
        return None
    if node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) != 1:
        return None
    output_axis = layer.output_axis(layer.weight.ndim) or 0
    channels = layer.weight.shape[output_axis]
    is_per_channel = bias.size == 1 or bias.size == bias.shape[-1] == channels
    return np.broadcast_to(bias.reshape(-1), channels) if is_per_channel else None
