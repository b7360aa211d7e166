"""FP8 for TensorRT: E4M3 pairs on the inputs of convolutions, products and fused attention.

Skips and pools get no pair. Unlike with INT8, TensorRT-RTX plans no fewer kernels with one.
"""

import math
from typing import ClassVar

from onnxq.graph.attention import Attention, attention_of
from onnxq.graph.encodings import FP8_ENCODING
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

    name = "fp8"
    encoding = FP8_ENCODING
    options: ClassVar[Options] = {
        "method": ("auto", "percentile", "mse", "max", "global"),  # `kl` compares with evenly spaced levels
        "refine": ("full", "fast", "none"),
        "weights": ("pair",),
        "weight_scale": ("max", "mse"),
        "percentile": None,
        "global_scale": None,
        "amax": None,
        "max_float": None,
        "remainder": None,
        "per_tensor_weights": None,
        "refresh_weight_scales": None,
        "include": None,
        "quantize_tensor": None,
    }
    shortest_attention = 32
    splits_attention = True
    least_gpu = 89
    gpus = "Ada, Hopper or Blackwell, such as an RTX 40 or 50, an L4 or an H100"

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        return OperandSpec(E4M3)

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        axis = None if options.per_tensor else layer.output_axis(layer.weight.ndim)
        return OperandSpec(E4M3, Granularity(axis))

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
        for size in attention.head_sizes:
            if size is not None and size not in _HEAD_SIZES:
                return f"attention with heads of {size} has no fast FP8 kernel"
        return None

    def fused_with(self, layer: Layer) -> tuple[list[Node], str]:
        attention = attention_of(layer.node)
        if attention is None:
            return [], ""
        return [attention.scores, attention.mixing], "attention is fused in FP8 only where both of its products are FP8"
