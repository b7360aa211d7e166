"""Which layers' inputs can be measured, and where their channels are."""

from dataclasses import dataclass

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import CONVOLUTIONS, Layer
from onnxq.graph.linear import channel_axis, channel_counts, is_linear_map
from onnxq.numerics.arrays import Array
from onnxq.passes.plan import Plan


@dataclass(frozen=True)
class ChannelLayout:
    """Where a tensor's channels are."""

    axis: int
    """Counted from the end, so it is negative."""
    count: int

    def split(self, values: Array) -> Array:
        """The values as [before, channels, after]. If they do not have this layout, they count as one channel."""
        is_mismatch = self.axis < -1 and (values.ndim < -self.axis or values.shape[self.axis] != self.count)
        if self.count == 1 or is_mismatch:
            return values.reshape(1, 1, -1)
        later_axes = values.shape[values.ndim + self.axis + 1 :]
        return values.reshape(-1, self.count, int(np.prod(later_axes)))


ONE_CHANNEL = ChannelLayout(-1, 1)
"""The layout of a tensor whose channels are not known."""


def channel_layouts(model: Model, plan: Plan) -> dict[str, ChannelLayout]:
    """The layout of each quantized tensor whose readers agree on it."""
    by_tensor: dict[str, set[ChannelLayout]] = {}
    for layer in _linear_layers(model, plan):
        layout = ChannelLayout(channel_axis(layer), channel_counts(layer)[0])
        by_tensor.setdefault(layer.data.name, set()).add(layout)
    return {name: layouts.pop() for name, layouts in by_tensor.items() if len(layouts) == 1}


def tunable_layers(model: Model, plan: Plan) -> list[Layer]:
    """The quantized layers whose inputs can be measured row by row."""

    def has_rows(layer: Layer) -> bool:
        if layer.node.op not in CONVOLUTIONS:
            return True
        # Values from inside a subgraph arrive flattened, so a Conv's patches cannot be cut from them.
        return layer.node.op == "Conv" and layer.node.graph is model.graph

    return [layer for layer in _linear_layers(model, plan) if has_rows(layer)]


def input_key(layer: Layer) -> str:
    """The key of a layer's moments. Layers that see the same rows share one, as query, key and value do."""
    node = layer.node
    return f"layer {node.name}" if node.op == "Conv" else f"tensor {layer.data.name}"


def _linear_layers(model: Model, plan: Plan) -> list[Layer]:
    return [layer for layer in plan.quantized_layers(model) if is_linear_map(layer) and layer.data.name in plan.inputs]
