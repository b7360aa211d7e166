"""The rules of TensorRT 10, 11 and RTX: its formats, the forms that it refuses, and those that it would not fuse."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxq.errors import Error, quoted
from onnxq.graph.attention import attention_of
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import (
    AVERAGE_POOLS,
    COMMUTING_OPS,
    CONVOLUTIONS,
    INTEGER_OPS,
    LAYER_OPS,
    QUANTIZER_OPS,
    Layer,
    as_layer,
)
from onnxq.graph.linear import has_factors
from onnxq.graph.quantizers import dequantizer_of, levels_type, quantizer_format, quantizer_input, unquantized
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
from onnxq.targets.formats.tensor_cores import TensorCoreFormat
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
_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": "int4"}
_FUSED_AFTER_CONVOLUTION = ("BatchNormalization", "Relu", "Sigmoid")
_FLOAT_ONLY = ("LayerNormalization", "Gelu", "Softmax", "Erf")


class TensorRT(Target):
    """TensorRT with explicit quantization and a strongly typed network."""

    name, opsets, least_written_opset = "tensorrt", range(13, 25), 19
    formats: ClassVar[Mapping[str, LayerFormat]] = {"int8": Int8(), "fp8": Fp8(), "int4": Int4(), "fp16": Fp16()}
    remainders: tuple[str, ...] = ("fp16", "fp32")
    weight_forms: tuple[str, ...] = ("int8", "pair")
    is_tensorrt = needs_symmetric_scales = fuses_pointwise_ops = True
    trtexec_flags: tuple[str, ...] = ("--stronglyTyped",)
    versions: tuple[Version, Version] = (10, 0), NEWEST
    """The oldest that it is for, and the one whose ops its files may use."""
    later_versions = "or later"

    def require_integers(self, asymmetric: bool, weight_bits: int, activation_bits: int) -> None:
        for asked, refused in (
            ("asymmetric: TensorRT takes no zero point but 0", asymmetric),
            (f"activation_bits: TensorRT has no {activation_bits}-bit activations", activation_bits != 8),
            ("weight_bits: TensorRT has no kernel for int4 weights with INT8 activations", weight_bits <= PACKED_BITS),
        ):
            if refused:
                other = ", or --format int4 for float ones" if asked.startswith("weight") else ""
                raise Error(f"{asked}. Use --target onnxruntime, which runs that{other}")

    def refuses(self, node: Node) -> Finding | None:
        is_contributed = node.domain == "com.microsoft" and (node.op.startswith("Q") or node.op in QUANTIZER_OPS)
        if node.kind in INTEGER_OPS or (is_contributed and node.op != "QuickGelu" and not is_only_in_rtx(node)):
            fix = "Quantize the FP32 model into standard Q/DQ nodes, or use the target onnxruntime"
            return error("refused-op", node, f"TensorRT does not take {node.kind}", fix)
        return None

    def op_findings(self, node: Node) -> Iterator[Finding]:
        needed = first_version(node)
        if is_only_in_rtx(node) and self.versions[1] == NEWEST:
            fix = "Build it with TensorRT-RTX, or export the model without it"
            yield warning("op", node, f"TensorRT-RTX imports {node.kind}, and other versions may not", fix)
        elif needed is None and node.op not in QUANTIZER_OPS:
            # The parser takes any op that a plugin has the name of. No one writes those for another runtime's ops.
            finding = error if node.domain == "com.microsoft" else warning
            yield finding("op", node, f"TensorRT's parser does not import {node.kind}", "Export the model without it")
        elif needed is not None and needed > self.versions[1]:
            message = f"TensorRT's parser imports {node.kind} only from {version_text(needed)} on"
            yield error("op", node, message, "Use the target tensorrt, or export the model without it")
        if node.kind == "Conv" and "kernel_shape" not in node.attrs and dequantizer_of(node.inputs[1]):
            finding = error if self.versions[1] < _INFERS_KERNEL_SHAPE else warning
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

    def quantizer_findings(self, node: Node, scale: Array) -> Iterator[Finding]:
        values = quantizer_input(node)
        if quantizer_format(node) == "int4" and "int4" in self.formats:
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
        for node in model.nodes():
            if node.kind in LAYER_OPS:
                yield from _layer_findings(node, self)
            elif node.kind == "QuantizeLinear":
                yield from _pair_findings(node)
            elif node.kind == "Add":
                yield from _residual_findings(node)
            elif node.kind == "Concat" and _is_quantized_next(node.outputs[0]):
                if _differ(source for tensor in node.inputs if (source := dequantizer_of(tensor))):
                    yield warning("concat", node, "its inputs have different scales", "Give them all one")
            elif node.kind in AVERAGE_POOLS and _only_output_is_quantized(node):
                yield warning("pooling", node, "only its output is quantized", "Put a pair on its input too")

    def hardware_for(self, formats: Iterable[str | None]) -> list[str]:
        known = (self.formats[name] for name in dict.fromkeys(formats) if name and name in self.formats)
        return [f"{x.name.upper()} needs a GPU of sm{x.least_gpu} or later: {x.gpus}" for x in known if x.least_gpu]

    def usage(self, path: Path, model: Model) -> list[str]:
        profile, oldest = build_profile(model), version_text(max(oldest_reader(model), self.versions[0]))
        words = ["trtexec", f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}", *self.trtexec_flags]
        lines = [f"Build it with TensorRT {oldest} {self.later_versions} (opset {model.opset}):"]
        if profile.unknown:
            names = quoted(tensor.name for tensor in profile.unknown)
            lines.insert(0, f"No sample showed the sizes of {names}. Add them to the shapes below, or trtexec takes 1.")
        return [*lines, shlex.join([*words, *profile_flags(profile)])]


TARGET = TensorRT()


def _attention_op_findings(node: Node) -> Iterator[Finding]:
    fix = "Write it as MatMul, Softmax and MatMul, as `onnxq quantize` does"
    if reason := why_attention_fails(node):
        yield error("op", node, reason, fix)
    elif node.inputs[0].dtype == FLOAT32:
        yield warning("op", node, "an Attention op builds in FP32 only for some shapes", fix)


def _block_findings(node: Node) -> Iterator[Finding]:
    block, length = node.attrs["block_size"], quantizer_input(node).dim(node.attrs.get("axis", 1))
    if not isinstance(quantizer_input(node), Constant):
        yield error("activation", node, "it quantizes an activation to INT4", "Keep INT4 for weights")
    elif length is not None and length > block and length % block:
        message = f"its axis of {length} is no multiple of its block of {block}, which TensorRT refuses or misreads"
        yield error("block", node, message, "Use a block that divides the axis")


def _type_findings(node: Node, target: Target) -> Iterator[Finding]:
    zero_point, stored = node.constant(2), node.constant(0) if node.op == "DequantizeLinear" else None
    dtype, name = levels_type(node), quantizer_format(node)
    if dtype == np.int32:
        yield error("bias", node, "it dequantizes an int32 bias", "Keep the bias in float; `onnxq quantize` mends this")
        return
    if node.input(2) is None and name == "int8":
        yield error("zero-point", node, "it has no zero point", "Write an int8 0; `onnxq quantize` mends this")
    if name not in target.formats:
        yield error("type", node, f"got {dtype}, expected int8", "Quantize to int8, or use the target tensorrt")
    elif dtype is not None and dtype.name != _TYPES[name]:
        fix = f"Quantize to {name}" + (", or use the target onnxruntime" if dtype.kind in "iu" else "")
        yield error("type", node, f"got {dtype}, expected {_TYPES[name]}", fix)
    if zero_point is not None and zero_point.astype(np.float32).any():
        fix = "Quantize symmetrically, or use the target onnxruntime"
        yield error("zero-point", node, "its zero point is not 0", fix)
    if stored is not None and "int8" not in target.weight_forms:
        yield error("weight-storage", node, "its weight is stored as integers", "Use float, Q, DQ: --weights pair")


def _only_output_is_quantized(node: Node) -> bool:
    readers = node.outputs[0].readers
    is_read_by_pairs = bool(readers) and all(reader.kind == "QuantizeLinear" for reader in readers)
    return is_read_by_pairs and not node.outputs[0].is_output and dequantizer_of(node.inputs[0]) is None


def _layer_findings(node: Node, target: Target) -> Iterator[Finding]:
    sources = [dequantizer_of(tensor) for tensor in node.inputs[:2]]
    formats = [source and quantizer_format(source) for source in sources]
    if all(sources) and formats[0] != formats[1]:
        message = f"its operands are {' and '.join(str(name).upper() for name in formats)}, which do not build together"
        yield error("mixture", node, message, "Give both one format, or leave the input of an INT4 weight in float")
    elif any(sources) and not all(sources) and "int4" not in formats:
        plain = node.inputs[sources.index(None)]
        yield warning("one-operand", node, f"{plain.name!r} is not quantized, so it runs in float", "Quantize both")
    for tensor, source in zip(node.inputs, sources, strict=False):
        maker = tensor.producer
        is_transposed = maker is not None and maker.kind == "Transpose" and "int4" not in formats
        if source and is_transposed and isinstance(unquantized(source), Constant):
            fix = "Transpose the weight first; `onnxq quantize` mends this"
            yield warning("weight-transpose", node, "a Transpose stands between its weight's DQ and it", fix)
    attention, layer_format = attention_of(node), target.formats.get(formats[0] or "")
    if all(sources) and attention and node is attention.scores and isinstance(layer_format, TensorCoreFormat):
        mixing = as_layer(attention.mixing)
        result = layer_format.quantized_output(mixing)
        is_closed = result is None or _is_quantized_next(result)
        reason = layer_format.why_unfused(attention, may_be_dynamic=True)
        if reason := reason or (None if is_closed else layer_format.fused_with(mixing)[1]):
            yield warning("attention", node, reason, "Leave both of its products in float")


def _pair_findings(node: Node) -> Iterator[Finding]:
    tensor = node.inputs[0]
    if isinstance(tensor, Constant):
        return
    twins = [reader for reader in tensor.readers if reader.kind == "QuantizeLinear"]
    if node is twins[0] and _differ(twins):
        yield warning("shared-scale", node, f"{tensor.name!r} is quantized with several scales", "Use one for all")
    maker = tensor.producer
    for reader in _readers_of_pair(node):
        if maker and maker.kind in (*CONVOLUTIONS, "BatchNormalization") and reader.kind in _FUSED_AFTER_CONVOLUTION:
            yield warning("inside-fusion", node, f"it parts {maker.op} from {reader.op}", "Remove this pair")
        elif maker and maker.kind == "Pad" and reader.kind == "Conv":
            yield warning("inside-fusion", node, "it parts Pad from Conv", "Move the pair before the Pad")
        elif reader.kind in _FLOAT_ONLY:
            yield warning("float-only", node, f"it feeds {reader.op}, which runs in float", "Remove this pair")


def _residual_findings(add: Node) -> Iterator[Finding]:
    sources = [tensor.producer for tensor in add.inputs]
    if all(source is not None and source.kind == "DequantizeLinear" for source in sources):
        makers = [unquantized(source).producer for source in sources if source]
        if any(maker is not None and maker.kind in CONVOLUTIONS for maker in makers):
            message = "both of its inputs are quantized, which parts it from the convolution"
            yield warning("residual", add, message, "Quantize the skip input only")


def _readers_of_pair(quantizer: Node) -> list[Node]:
    ends = [node for node in quantizer.outputs[0].readers if node.kind == "DequantizeLinear"]
    return [reader for end in ends for reader in end.outputs[0].readers]


def _is_quantized_next(tensor: Tensor) -> bool:
    while (reader := tensor.only_reader) and reader.kind in COMMUTING_OPS:
        tensor = reader.outputs[0]
    return bool(tensor.readers) and not tensor.is_output and all(x.kind == "QuantizeLinear" for x in tensor.readers)


def _differ(quantizers: Iterable[Node]) -> bool:
    return len({scale.astype("f4").tobytes() for node in quantizers if (scale := node.constant(1)) is not None}) > 1
