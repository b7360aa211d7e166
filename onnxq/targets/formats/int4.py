"""INT4 weights for products, with a scale for each block of input channels. Activations stay float."""

from typing import ClassVar

import numpy as np

from onnxq.graph.ir import Model, Tensor, upstream_of
from onnxq.graph.layers import CONVOLUTIONS, RESHAPES, Layer, inner_axis
from onnxq.graph.linear import channel_counts, has_factors
from onnxq.graph.quantizers import running_format
from onnxq.numerics.integer_format import Int4Format
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats import BLOCK_SIZES
from onnxq.targets.formats.base import LayerFormat, Options, WeightOptions
from onnxq.targets.formats.tensor_cores import NARROWEST, TOO_NARROW

_OPTIONS: Options = {
    "refine": ("full", "fast", "none"),
    "weight_scale": ("max", "mse"),
    **dict.fromkeys(("block_size", "max_float", "remainder", "refresh_weight_scales", "include")),
}


class Int4(LayerFormat):
    """A DQ with a `block_size` before the product, which TensorRT fuses into it."""

    name, least_opset, quantizes_weights = "int4", 21, True
    options: ClassVar[Options] = _OPTIONS
    least_gpu, gpus = 80, "Ampere or later, such as an RTX 30, an A100 or a Jetson Orin"

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        """The block asked for, or the largest under it that divides K: TensorRT takes K over the count of scales."""
        depth = channel_counts(layer)[0]
        block = max(size for size in BLOCK_SIZES if size <= options.block_size and depth % size == 0)
        number_format = Int4Format("int4", -8, 7, 4, options.asymmetric)
        return OperandSpec(number_format, Granularity(inner_axis(layer.node, 1) % 2, block))

    def why_impossible(self, layer: Layer) -> str | None:
        if layer.weight_index is None:
            return "INT4 is for weights, and it has none"
        if layer.node.op in CONVOLUTIONS:
            return "INT4 is for products, and it is a convolution"
        if layer.weight_index != 1 or layer.weight.ndim != 2:
            return "INT4 needs one matrix as the second operand"
        if channel_counts(layer)[0] % BLOCK_SIZES[0]:
            return f"K is no multiple of {BLOCK_SIZES[0]}, the smallest block"
        return None

    def why_slow(self, layer: Layer) -> str | None:
        if (outputs := channel_counts(layer)[1]) < NARROWEST:
            return TOO_NARROW
        return "N is odd, so TensorRT would expand the INT4 weight in every run" if outputs % 2 else None

    def keep_fused(self, model: Model) -> None:
        """Put a Mul by ones between a Transpose and an INT4 product. It runs in the Transpose's kernel.

        TensorRT would fold the Transpose into an FP16 product, and expand the weight for that in every run.
        """
        parted: dict[Tensor, Tensor] = {}
        for node in model.nodes():
            if node.kind != "MatMul" or running_format(node) != self.name or not _is_transposed(data := node.inputs[0]):
                continue
            if data not in parted and (depth := node.inputs[1].dim(0)) is not None:
                ones = np.ones(depth, node.inputs[1].dtype)  # a single 1 would be optimized away
                parted[data] = model.add(data.inputs[0].graph, "Mul", [data, ones], f"{data.name}_dense")
            node.inputs[0] = parted.get(data, data)
        if parted:
            model.tidy()


class Int4ForCpu(Int4):
    """The same DQ, which onnxruntime fuses into its MatMulNBits. That also takes zero points."""

    options: ClassVar[Options] = {**_OPTIONS, "asymmetric": None}

    def why_slow(self, layer: Layer) -> str | None:
        if has_factors(layer.node) or layer.node.attrs.get("transA"):
            return "MatMulNBits has no alpha, beta or transA"
        return TOO_NARROW if channel_counts(layer)[1] < NARROWEST else None

    def keep_fused(self, model: Model) -> None:
        """MatMulNBits takes any input."""


def _is_transposed(tensor: Tensor) -> bool:
    node = upstream_of(tensor, RESHAPES).producer
    return node is not None and node.kind == "Transpose"
