"""The rules of onnxruntime's CPU provider, and the pairs that it would not fuse."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxq.graph.ir import Constant, Model, Node
from onnxq.graph.layers import COMMUTING_OPS, Layer
from onnxq.graph.quantizers import dequantizer_of, quantizer_format, unquantized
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

    name, opsets, least_written_opset = "onnxruntime", range(10, 25), 13
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8ForCpu(), "int4": Int4ForCpu()}
    remainders, weight_forms = ("fp32",), ("int8",)
    quantizes_bias = quantizes_outputs = quantizes_tables = True
    scale_preserving_ops = (*COMMUTING_OPS, "Resize")

    def quantizer_findings(self, node: Node, scale: Array) -> Iterator[Finding]:
        if quantizer_format(node) == "fp8":
            yield error("type", node, "it is FP8, which the CPU provider only simulates", "Use the target tensorrt")

    def weight_axis_findings(self, layer: Layer, axis: int, rank: int) -> Iterator[Finding]:
        if layer.node.op != "ConvTranspose":  # which never fuses, so any axis works
            yield from super().weight_axis_findings(layer, axis, rank)

    def fusion_findings(self, model: Model) -> Iterator[Finding]:
        may_saturate = not read_metadata(model).get("full_range_weights")
        for node in model.nodes():
            if node.kind not in ("Conv", "Gemm", "MatMul"):
                continue
            data, weight = (dequantizer_of(tensor) for tensor in node.inputs[:2])
            if data is None and weight is not None and weight.attrs.get("block_size"):
                yield from _block_findings(node, weight)
            elif (data is None) != (weight is None):
                yield warning("one-operand", node, "one operand is not quantized, so it runs in float", "Quantize both")
            if data is None or weight is None:
                continue
            if (zero_point := data.constant(2)) is not None and zero_point.dtype == np.int8:
                yield warning("type", node, "its activation is int8, which has slower kernels on x86", "Use uint8")
            if node.op == "Conv" and any(x.op != "QuantizeLinear" for x in fused_output(node).readers or [node]):
                yield warning("output", node, "its output is not quantized, so it runs in float", "Put a pair on it")
            if (bias := node.input(2)) is not None and dequantizer_of(bias) is None:
                yield warning("bias", node, "its bias is float, which may keep it from fusing", "Store it as int32")
            if may_saturate and (levels := _signed_levels(weight)) is not None and _can_saturate(node, levels):
                message = "without VNNI, two of its u8 x s8 products can overflow the 16 bits that they are added in"
                yield error("saturation", node, message, "Keep its weight within -64 to 64")

    def usage(self, path: Path, model: Model) -> list[str]:
        needs = (
            ", on a CPU with VNNI, AMX or ARM dot products" if read_metadata(model).get("full_range_weights") else ""
        )
        return [f"Run it with onnxruntime's CPU provider{needs}."]


TARGET = OnnxRuntime()


def _block_findings(node: Node, weight: Node) -> Iterator[Finding]:
    block = weight.attrs["block_size"]
    is_plain = node.op != "Conv" and not node.attrs.get("transB") and weight.attrs.get("axis", 1) in (0, -2)
    if not is_plain or weight.outputs[0].only_reader is not node or block < BLOCK_SIZES[0] or block.bit_count() > 1:
        fix = (
            f"Give each product its own [K, N] weight, with blocks of {BLOCK_SIZES[0]} or a larger power of two along K"
        )
        yield warning("block", node, "it does not fuse into MatMulNBits, so its weight is expanded in every run", fix)


def _signed_levels(dequantizer: Node) -> Array | None:
    stored, scale, zero_point = unquantized(dequantizer), dequantizer.constant(1), dequantizer.constant(2)
    if not isinstance(stored, Constant) or scale is None or scale.ndim > 1:
        return None
    if stored.values.dtype == np.int8:
        return stored.values
    if zero_point is None or zero_point.dtype != np.int8:
        return None
    axis, rank = dequantizer.attrs.get("axis", 1) if scale.size > 1 else None, stored.values.ndim
    if axis is not None and stored.dim(axis) != scale.size:
        return None
    with np.errstate(all="ignore"):
        return np.clip(np.rint(stored.values / along(scale, axis, rank)) + along(zero_point, axis, rank), -128, 127)


def _can_saturate(node: Node, levels: Array) -> bool:
    """Whether a filter's worst two weights overflow 16 bits. Which two meet depends on the kernel's layout."""
    if not levels.size or 2 * max(int(levels.max()), -int(levels.min())) * _LARGEST_ACTIVATION <= _INT16.max:
        return False
    axis = Layer(node, 1).output_axis(levels.ndim)
    filters = levels.reshape(1, -1) if axis is None else np.moveaxis(levels, axis, 0).reshape(levels.shape[axis], -1)
    ordered = np.sort(filters, axis=1).astype(np.int32) * _LARGEST_ACTIVATION
    return bool(ordered[:, -2:].sum(1).max() > _INT16.max or ordered[:, :2].sum(1).min() < _INT16.min)
