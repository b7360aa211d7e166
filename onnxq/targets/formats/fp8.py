"""FP8 for TensorRT: E4M3 pairs on the inputs of convolutions, products and fused attention.

Skips and pools get no pair. Unlike with INT8, TensorRT-RTX plans no fewer kernels with one.
"""

import math
from typing import ClassVar

from onnxq.graph.attention import Attention, attention_of
from onnxq.graph.ir import Node
from onnxq.graph.layers import CONVOLUTIONS, Layer
from onnxq.graph.linear import channel_counts
from onnxq.numerics.float8_format import E4M3
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats.base import Options, WeightOptions
from onnxq.targets.formats.tensor_cores import NARROWEST, TensorCoreFormat

_MOST_KERNEL_POSITIONS = 32
_HEAD_SIZES = range(16, 257, 8)


class Fp8(TensorCoreFormat):
    """E4M3 activations with one scale, and E4M3 weights with one for each output channel."""

    name, least_opset = "fp8", E4M3.opset
    options: ClassVar[Options] = {
        "method": ("auto", "percentile", "mse", "max", "global"),  # `kl` compares with evenly spaced levels
        "refine": ("full", "fast", "none"),
        "weights": ("pair",),
        "weight_scale": ("max", "mse"),
        **dict.fromkeys(("percentile", "global_scale", "amax", "max_float", "remainder", "per_tensor_weights")),
        **dict.fromkeys(("refresh_weight_scales", "include", "quantize_tensor")),
    }
    shortest_attention, splits_attention = 32, True
    least_gpu, gpus = 89, "Ada, Hopper or Blackwell, such as an RTX 40 or 50, an L4 or an H100"

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        return OperandSpec(E4M3)

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        return OperandSpec(E4M3, Granularity(None if options.per_tensor else layer.output_axis(layer.weight.ndim)))

    def why_slow(self, layer: Layer) -> str | None:
        if layer.node.op == "ConvTranspose":
            return "TensorRT has no FP8 ConvTranspose"
        if layer.node.op in CONVOLUTIONS:
            if math.prod(layer.weight.shape[2:]) > _MOST_KERNEL_POSITIONS:
                return f"TensorRT has no FP8 Conv with over {_MOST_KERNEL_POSITIONS} kernel positions"
            if min(channel_counts(layer)) // layer.groups <= NARROWEST:
                return f"FP8 has no fast Conv with {NARROWEST} input or output channels or fewer in a group"
        return super().why_slow(layer)

    def why_unfused(self, attention: Attention, may_be_dynamic: bool = False) -> str | None:
        if attention.length is not None and attention.length < self.shortest_attention:
            return f"attention whose sequence is under {self.shortest_attention} is fused only in FP16"
        other = next((size for size in attention.head_sizes if size is not None and size not in _HEAD_SIZES), None)
        return None if other is None else f"attention with heads of {other} has no fast FP8 kernel"

    def fused_with(self, layer: Layer) -> tuple[list[Node], str]:
        if (attention := attention_of(layer.node)) is None:
            return [], ""
        return [attention.scores, attention.mixing], "attention is fused in FP8 only where both of its products are FP8"
