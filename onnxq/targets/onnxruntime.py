"""The rules of onnxruntime's CPU provider, and the pairs that it would not fuse."""

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxq.graph.body_constants import body_constants
from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.graph.layers import COMMUTING_OPS, Layer
from onnxq.graph.quantizers import dequantizer_of, operand_dequantizers, quantizer_encoding, unquantized
from onnxq.graph.state import cache_inputs
from onnxq.numerics.arrays import Array, along
from onnxq.results.findings import Finding, error, warning
from onnxq.storage.metadata import read_metadata
from onnxq.targets.base import Target
from onnxq.targets.formats import BLOCK_SIZES
from onnxq.targets.formats.base import LayerFormat
from onnxq.targets.formats.int4 import Int4ForCpu
from onnxq.targets.formats.int8_cpu import Int8ForCpu, fused_output

_LARGEST_ACTIVATION = 255
_INT16 = np.iinfo(np.int16)


class OnnxRuntime(Target):
    """onnxruntime's CPU provider, which fuses Q/DQ pairs into its integer kernels."""

    name = "onnxruntime"
    opsets = range(10, 25)
    least_written_opset = 13
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8ForCpu(), "int4": Int4ForCpu()}
    remainders = ("fp32",)
    weight_forms = ("int8",)
    runs_node_by_node = True
    quantizes_bias = True
    quantizes_outputs = True
    quantizes_tables = True
    scale_preserving_ops = (*COMMUTING_OPS, "Resize")

    def quantizer_findings(self, node: Node, scale: Array) -> Iterator[Finding]:
        encoding = quantizer_encoding(node)
        if not encoding.is_supported:
            message = f"it is {encoding.name}, which is in none of onnxq's formats, so it may have no integer kernel"
            yield warning("type", node, message, "Quantize to uint8 or int8, or time it with `onnxq bench`")
        elif encoding.name not in self.formats:
            message = f"it is {encoding.name.upper()}, which the CPU provider only simulates"
            yield error("type", node, message, "Use the target tensorrt")

    def weight_axis_findings(self, layer: Layer, axis: int, rank: int) -> Iterator[Finding]:
        if layer.node.op != "ConvTranspose":  # which never fuses, so any axis works
            yield from super().weight_axis_findings(layer, axis, rank)

    def fusion_findings(self, model: Model) -> Iterator[Finding]:
        may_saturate = not _is_for_wide_sums(model)
        for node in model.nodes():
            if node.kind not in ("Conv", "Gemm", "MatMul"):
                continue
            data, weight = operand_dequantizers(node)
            if data is not None and weight is not None:
                yield from _integer_kernel_findings(node, data)
                if may_saturate:
                    yield from _saturation_findings(node, weight)
            elif weight is not None and weight.attrs.get("block_size"):
                yield from _block_findings(node, weight)
            elif data is not None or weight is not None:
                yield warning("one-operand", node, "one operand is not quantized, so it runs in float", "Quantize both")

    def affords_per_token_scales(self, model: Model) -> bool:
        """Each node is a pass over its tensor, which is short only in a decoder's steps."""
        return bool(cache_inputs(model))

    def constants_of_one_branch(self, model: Model) -> Container[Tensor]:
        """It fuses weights in blocks only if their own branch holds them."""
        return body_constants(model)

    def usage(self, path: Path, model: Model) -> list[str]:
        if _is_for_wide_sums(model):
            return ["Run it with onnxruntime's CPU provider, on a CPU with VNNI, AMX or ARM dot products."]
        return ["Run it with onnxruntime's CPU provider."]


TARGET = OnnxRuntime()


def _is_for_wide_sums(model: Model) -> bool:
    """Whether the model was written for CPUs that add their products in 32 bits, and so cannot saturate."""
    return bool(read_metadata(model).get("full_range_weights"))


def _integer_kernel_findings(node: Node, data: Node) -> Iterator[Finding]:
    """What keeps a layer with two quantized operands from its fastest kernel. `data` is its activation's DQ."""
    zero_point = data.constant(2)
    if zero_point is not None and zero_point.dtype == np.int8:
        yield warning("type", node, "its activation is int8, which has slower kernels on x86", "Use uint8")
    if node.op == "Conv":
        readers = fused_output(node).readers
        if not readers or any(reader.op != "QuantizeLinear" for reader in readers):
            yield warning("output", node, "its output is not quantized, so it runs in float", "Put a pair on it")
    bias = node.input(2)
    if bias is not None and dequantizer_of(bias) is None:
        yield warning("bias", node, "its bias is float, which may keep it from fusing", "Store it as int32")


def _saturation_findings(node: Node, weight: Node) -> Iterator[Finding]:
    levels = _signed_levels(weight)
    if levels is not None and _can_saturate(node, levels):
        message = "without VNNI, two of its u8 x s8 products can overflow the 16 bits that they are added in"
        yield error("saturation", node, message, "Keep its weight within -64 to 64")


def _block_findings(node: Node, weight: Node) -> Iterator[Finding]:
    block = weight.attrs["block_size"]
    smallest = BLOCK_SIZES[0]
    has_blocks_along_k = node.op != "Conv" and not node.attrs.get("transB") and weight.attrs.get("axis", 1) in (0, -2)
    has_own_weight = weight.outputs[0].only_reader is node
    is_power_of_two = block.bit_count() == 1
    if not (has_blocks_along_k and has_own_weight and block >= smallest and is_power_of_two):
        fix = f"Give each product its own [K, N] weight, with blocks of {smallest} or a larger power of two along K"
        yield warning("block", node, "it does not fuse into MatMulNBits, so its weight is expanded in every run", fix)


def _signed_levels(dequantizer: Node) -> Array | None:
    """The levels of an int8 weight, whether it is stored as them or as float before a Q. None for anything else."""
    stored = unquantized(dequantizer)
    scale = dequantizer.constant(1)
    zero_point = dequantizer.constant(2)
    if not isinstance(stored, Constant) or scale is None or scale.ndim > 1:
        return None
    if stored.values.dtype == np.int8:
        return stored.values
    if zero_point is None or zero_point.dtype != np.int8:
        return None
    axis = dequantizer.attrs.get("axis", 1) if scale.size > 1 else None
    if axis is not None and stored.dim(axis) != scale.size:
        return None
    rank = stored.values.ndim
    with np.errstate(all="ignore"):
        levels = np.rint(stored.values / along(scale, axis, rank)) + along(zero_point, axis, rank)
        return np.clip(levels, -128, 127)


def _can_saturate(node: Node, levels: Array) -> bool:
    """Whether a filter's worst two weights overflow 16 bits. Which two meet depends on the kernel's layout."""
    if not levels.size:
        return False
    largest_weight = max(int(levels.max()), -int(levels.min()))
    if 2 * largest_weight * _LARGEST_ACTIVATION <= _INT16.max:
        return False
    axis = Layer(node, weight_index=1).output_axis(levels.ndim)
    filters = levels.reshape(1, -1) if axis is None else np.moveaxis(levels, axis, 0).reshape(levels.shape[axis], -1)
    products = np.sort(filters, axis=1).astype(np.int32) * _LARGEST_ACTIVATION
    greatest_sum = products[:, -2:].sum(1).max()
    least_sum = products[:, :2].sum(1).min()
    return bool(greatest_sum > _INT16.max or least_sum < _INT16.min)
