"""INT4 weights for products, with a scale for each block of input channels. Activations stay float."""

from typing import ClassVar

import numpy as np

from onnxq.graph.encodings import INT4_ENCODING
from onnxq.graph.ir import Model, Tensor, upstream_of
from onnxq.graph.layers import CONVOLUTIONS, RESHAPES, Layer, inner_axis
from onnxq.graph.linear import channel_counts, has_factors
from onnxq.graph.quantizers import layer_encoding
from onnxq.numerics.integer_format import Int4Format
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats import BLOCK_SIZES
from onnxq.targets.formats.base import LayerFormat, Options, WeightOptions
from onnxq.targets.formats.tensor_cores import NARROWEST, TOO_NARROW

_OPTIONS: Options = {
    "refine": ("full", "fast", "none"),
    "weight_scale": ("max", "mse"),
    "block_size": None,
    "max_float": None,
    "remainder": None,
    "refresh_weight_scales": None,
    "include": None,
}


class Int4(LayerFormat):
    """A DQ with a `block_size` before the product, which TensorRT fuses into it."""

    name = "int4"
    encoding = INT4_ENCODING
    quantizes_weights = True
    options: ClassVar[Options] = _OPTIONS
    least_gpu = 80
    gpus = "Ampere or later, such as an RTX 30, an A100 or a Jetson Orin"

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        """Blocks of the size asked for, or of the largest size under it that divides K.

        TensorRT works the size out as K over the number of scales, so it would misread a shorter last block.
        """
        depth, _ = channel_counts(layer)
        block = max(size for size in BLOCK_SIZES if size <= options.block_size and depth % size == 0)
        number_format = Int4Format("int4", low=-8, high=7, bits=4, asymmetric=options.asymmetric)
        axis = inner_axis(layer.node, 1) % 2  # counted from the front of a matrix
        return OperandSpec(number_format, Granularity(axis, block))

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
        _, outputs = channel_counts(layer)
        if outputs < NARROWEST:
            return TOO_NARROW
        return "N is odd, so TensorRT would expand the INT4 weight in every run" if outputs % 2 else None

    def keep_fused(self, model: Model) -> None:
        """Put a Mul by ones between a Transpose and an INT4 product. It runs in the Transpose's kernel.

        TensorRT would fold the Transpose into an FP16 product, and expand the weight for that in every run.
        """
        multiplied: dict[Tensor, Tensor] = {}
        for node in model.nodes():
            if node.kind != "MatMul" or layer_encoding(node) != self.encoding:
                continue
            data, weight = node.inputs
            if not _is_transposed(data):
                continue
            depth = weight.dim(0)
            if data not in multiplied and depth is not None:
                ones = np.ones(depth, weight.dtype)  # a single 1 would be optimized away
                multiplied[data] = model.add(data.inputs[0].graph, "Mul", [data, ones], f"{data.name}_dense")
            node.inputs[0] = multiplied.get(data, data)
        if multiplied:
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
