"""What it costs to leave a group of layers in float."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.linear import channel_counts, is_linear_map
from onnxq.numerics.arrays import Array
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup
from onnxq.passes.plan.selection import user_choices
from onnxq.targets import target_named

# On a CPU, the multiply-adds that take as long as these do. They are from profiles of MobileNetV3 and ResNet-50.
_CONVERTING_A_VALUE = 100  # to float and its layout, or back
_READING_A_FLOAT_WEIGHT = 6


def float_costs(candidate: Candidate, groups: Sequence[LayerGroup], multiply_adds: Mapping[str, float]) -> Array:
    """Each group's cost as a percentage of all multiply-adds, or infinity if the user asked to quantize a layer."""
    total = sum(multiply_adds.values()) or 1
    asked_for = {node.name for node in user_choices(candidate.model, candidate.settings).nodes}
    costs = dict(multiply_adds)
    if has_integer_convolutions(candidate):
        for layer in filter(is_linear_map, candidate.plan.quantized_layers(candidate.model)):
            costs[layer.node.name] = _between_integer_kernels(layer, costs.get(layer.node.name, 0.0))

    def cost(group: LayerGroup) -> float:
        if not asked_for.isdisjoint(group.names):
            return np.inf
        return sum(100 * costs.get(name, 0.0) / total for name in group.names)

    return np.array([cost(group) for group in groups])


def has_integer_convolutions(candidate: Candidate) -> bool:
    """Whether it is mostly a CNN whose kernels hand on integers, so that a float layer among them costs much time."""
    if not target_named(candidate.settings.target).quantizes_outputs:
        return False
    ops = [layer.op for layer in candidate.plan.layers if layer.is_quantized]
    return 2 * ops.count("Conv") > len(ops)


def _between_integer_kernels(layer: Layer, multiply_adds: float) -> float:
    """A float layer's time among integer ones. In a mobile CNN, that is mostly converting its input and its output."""
    positions = multiply_adds / layer.weight.size
    converted = positions * sum(channel_counts(layer))
    return multiply_adds + _CONVERTING_A_VALUE * converted + _READING_A_FLOAT_WEIGHT * layer.weight.size
