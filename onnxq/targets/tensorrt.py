"""The rules of TensorRT 10, 11 and RTX: its formats, and the ops and quantizers that it refuses."""

import shlex
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxq.errors import Error, quoted
from onnxq.graph.encodings import INT8_ENCODING
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import (
    INTEGER_OPS,
    QUANTIZER_OPS,
    Layer,
)
from onnxq.graph.linear import has_factors
from onnxq.graph.quantizers import dequantizer_of, levels_type, quantizer_encoding, quantizer_input
from onnxq.graph.recurrent import reads_widened_sequence
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import PACKED_BITS
from onnxq.results.findings import Finding, error, warning
from onnxq.storage.build_profile import build_profile
from onnxq.targets.base import Target
from onnxq.targets.formats.base import LayerFormat
from onnxq.targets.formats.fp8 import Fp8
from onnxq.targets.formats.fp16 import Fp16
from onnxq.targets.formats.int4 import Int4
from onnxq.targets.formats.int8 import Int8
from onnxq.targets.tensorrt_fusion import placement_findings
from onnxq.targets.tensorrt_ops import (
    NEWEST,
    Version,
    first_version,
    is_only_in_rtx,
    oldest_reader,
    version_text,
    why_attention_fails,
)
from onnxq.targets.trtexec import profile_flags

_INFERS_KERNEL_SHAPE = (10, 4)


class TensorRT(Target):
    """TensorRT with explicit quantization and a strongly typed network."""

    name = "tensorrt"
    opsets = range(13, 25)
    least_written_opset = 19
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8(), "fp8": Fp8(), "int4": Int4(), "fp16": Fp16()}
    remainders: tuple[str, ...] = ("fp16", "fp32")
    weight_forms: tuple[str, ...] = ("int8", "pair")
    is_tensorrt = True
    needs_symmetric_scales = True
    fuses_pointwise_ops = True
    trtexec_flags: tuple[str, ...] = ("--stronglyTyped",)
    oldest_version: Version = (10, 0)
    newest_version: Version = NEWEST
    """The version whose ops its files may use."""
    later_versions = "or later"
    """The words that follow the oldest version in `usage`."""

    def require_integers(self, asymmetric: bool, weight_bits: int, activation_bits: int) -> None:
        fix = "Use --target onnxruntime, which runs that"
        if asymmetric:
            raise Error(f"asymmetric: TensorRT takes no zero point but 0. {fix}")
        if activation_bits != 8:
            raise Error(f"activation_bits: TensorRT has no {activation_bits}-bit activations. {fix}")
        if weight_bits <= PACKED_BITS:
            raise Error(
                "weight_bits: TensorRT has no kernel for int4 weights with INT8 activations. "
                f"{fix}, or --format int4 for float ones"
            )

    def refuses(self, node: Node) -> Finding | None:
        if node.kind in INTEGER_OPS or (_is_onnxruntimes_quantized_op(node) and not is_only_in_rtx(node)):
            fix = "Quantize the FP32 model into standard Q/DQ nodes, or use the target onnxruntime"
            return error("refused-op", node, f"TensorRT does not take {node.kind}", fix)
        return None

    def op_findings(self, node: Node) -> Iterator[Finding]:
        yield from self._import_findings(node)
        if node.kind == "Conv" and "kernel_shape" not in node.attrs and dequantizer_of(node.inputs[1]):
            finding = error if self.newest_version < _INFERS_KERNEL_SHAPE else warning
            message = f"it has no kernel_shape, which parsers before {version_text(_INFERS_KERNEL_SHAPE)} need here"
            yield finding("kernel-shape", node, message, "Write the attribute; `onnxq quantize` mends this")
        if has_factors(node) and node.outputs[0].dtype == FLOAT16:
            message = "the parser makes its alpha or beta an FP32 constant, which may not build beside FP16"
            yield warning("gemm-factors", node, message, "Multiply them into its weight and bias")
        if reads_widened_sequence(node):
            finding = warning if node.inputs[0].dim(0) is None else error
            message = "its sequence comes from a Cast to FP32, which TensorRT-RTX does not build at a fixed length"
            yield finding("recurrent-cast", node, message, "Put Max(x, x) between them; `onnxq quantize` mends this")
        if node.kind == "Attention":
            yield from _attention_op_findings(node)

    def _import_findings(self, node: Node) -> Iterator[Finding]:
        """A finding if the parser lacks a node's op, in every version or in some."""
        needed = first_version(node)
        if is_only_in_rtx(node) and self.newest_version == NEWEST:
            fix = "Build it with TensorRT-RTX, or export the model without it"
            yield warning("op", node, f"TensorRT-RTX imports {node.kind}, and other versions may not", fix)
        elif needed is None and node.op not in QUANTIZER_OPS:
            # The parser takes any op that a plugin has the name of. No one writes those for another runtime's ops.
            finding = error if node.domain == "com.microsoft" else warning
            yield finding("op", node, f"TensorRT's parser does not import {node.kind}", "Export the model without it")
        elif needed is not None and needed > self.newest_version:
            message = f"TensorRT's parser imports {node.kind} only from {version_text(needed)} on"
            yield error("op", node, message, "Use the target tensorrt, or export the model without it")

    def quantizer_findings(self, node: Node, scale: Array) -> Iterator[Finding]:
        values = quantizer_input(node)
        encoding = quantizer_encoding(node)
        if encoding.needs_blocks and encoding.name in self.formats:
            yield from _block_findings(node)
        elif node.attrs.get("block_size") or scale.ndim > 1:
            yield error("scale", node, "it has a scale for each block", "Use one for each output channel")
        elif scale.size > 1 and isinstance(values, Constant) and "axis" not in node.attrs:
            yield error("weight-axis", node, "it has a scale per channel, and no axis", "Write the axis attribute")
        elif scale.ndim and scale.size <= 1:
            one_channel = isinstance(values, Constant) and "axis" in node.attrs and values.dim(node.attrs["axis"]) == 1
            if not one_channel:
                yield error("scale", node, "its one scale has shape [1], expected rank 0", "Make it a scalar")
        yield from _type_findings(node, self)

    def weight_axis_findings(self, layer: Layer, axis: int, rank: int) -> Iterator[Finding]:
        if layer.node.op == "ConvTranspose" and self.formats["int8"].weight_axis(layer, rank) is None:
            message = "this ConvTranspose has a weight scale per channel"
            yield error("weight-axis", layer.node, message, "Use one in all")
        else:
            yield from super().weight_axis_findings(layer, axis, rank)

    def fusion_findings(self, model: Model) -> Iterator[Finding]:
        return placement_findings(model, self)

    def hardware_for(self, formats: Iterable[str | None]) -> list[str]:
        sentences = []
        for name in filter(None, dict.fromkeys(formats)):
            layer_format = self.formats.get(name)
            if layer_format is not None and layer_format.least_gpu:
                needs = f"a GPU of sm{layer_format.least_gpu} or later: {layer_format.gpus}"
                sentences.append(f"{name.upper()} needs {needs}")
        return sentences

    def constants_of_one_branch(self, model: Model) -> Container[Tensor]:
        """It builds no model in which the quantizers of two branches read one constant."""
        return {tensor for node in model.nodes() if node.kind in QUANTIZER_OPS for tensor in node.inputs}

    def usage(self, path: Path, model: Model) -> list[str]:
        profile = build_profile(model)
        lines = []
        if profile.unknown:
            names = quoted(tensor.name for tensor in profile.unknown)
            lines.append(f"No sample showed the sizes of {names}. Add them to the shapes below, or trtexec takes 1.")
        oldest = version_text(max(oldest_reader(model), self.oldest_version))
        lines.append(f"Build it with TensorRT {oldest} {self.later_versions} (opset {model.opset}):")
        command = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}", *self.trtexec_flags]
        lines.append(shlex.join([*command, *profile_flags(profile)]))
        return lines


TARGET = TensorRT()


def _is_onnxruntimes_quantized_op(node: Node) -> bool:
    """Whether a node is one of onnxruntime's own Q and DQ, or of its integer ops, whose names start with Q."""
    if node.domain != "com.microsoft" or node.op == "QuickGelu":
        return False
    return node.op.startswith("Q") or node.op in QUANTIZER_OPS


def _attention_op_findings(node: Node) -> Iterator[Finding]:
    fix = "Write it as MatMul, Softmax and MatMul, as `onnxq quantize` does"
    if reason := why_attention_fails(node):
        yield error("op", node, reason, fix)
    elif node.inputs[0].dtype == FLOAT32:
        yield warning("op", node, "an Attention op builds in FP32 only for some shapes", fix)


def _block_findings(node: Node) -> Iterator[Finding]:
    values = quantizer_input(node)
    block = node.attrs["block_size"]
    length = values.dim(node.attrs.get("axis", 1))
    if not isinstance(values, Constant):
        yield error("activation", node, "it quantizes an activation to INT4", "Keep INT4 for weights")
    elif length is not None and length > block and length % block:
        message = f"its axis of {length} is no multiple of its block of {block}, which TensorRT refuses or misreads"
        yield error("block", node, message, "Use a block that divides the axis")


def _type_findings(node: Node, target: Target) -> Iterator[Finding]:
    """What is wrong with a quantizer's type of levels, its zero point, and how its weight is stored."""
    dtype = levels_type(node)
    if dtype == np.int32:
        yield error("bias", node, "it dequantizes an int32 bias", "Keep the bias in float; `onnxq quantize` mends this")
        return
    encoding = quantizer_encoding(node)
    if node.input(2) is None and encoding == INT8_ENCODING:
        yield error("zero-point", node, "it has no zero point", "Write an int8 0; `onnxq quantize` mends this")

    expected = encoding if encoding.name in target.formats else INT8_ENCODING
    if dtype is not None and dtype.name != expected.level_types[0]:
        fix = f"Quantize to {expected.name}"
        if encoding.is_supported and encoding.name not in target.formats:
            fix += ", or use the target tensorrt"
        elif dtype.kind in "iu":
            fix += ", or use the target onnxruntime"
        yield error("type", node, f"got {dtype}, expected {expected.level_types[0]}", fix)

    zero_point = node.constant(2)
    if zero_point is not None and zero_point.astype(np.float32).any():
        fix = "Quantize symmetrically, or use the target onnxruntime"
        yield error("zero-point", node, "its zero point is not 0", fix)
    has_stored_levels = node.op == "DequantizeLinear" and node.constant(0) is not None
    if has_stored_levels and "int8" not in target.weight_forms:
        yield error("weight-storage", node, "its weight is stored as integers", "Use float, Q, DQ: --weights pair")
