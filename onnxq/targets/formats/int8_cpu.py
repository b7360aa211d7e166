"""INT8 for onnxruntime's CPU provider: uint8 activations, and pairs on both sides of each integer kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from onnxq.graph.gating import gated_range, is_hard_gate
from onnxq.graph.integer_forms import constant_operand, is_spatial_mean
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, COMMUTING_OPS, Layer
from onnxq.numerics.bounds import Bounds
from onnxq.numerics.integer_format import PACKED_BITS, IntegerFormat, symmetric_integers
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats.base import Allowed, LayerFormat, Options, Sites, WeightOptions
from onnxq.targets.formats.int8 import INT8_OPTIONS

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_INTEGER_KERNELS = ("Add", "Mul", "Concat", "MaxPool", "Resize", "Sigmoid", "LeakyRelu", *AVERAGE_POOLS)
# Without VNNI, u8 x s8 kernels add two products in 16 bits: 2 * 255 * 64 is under 32,767.
_LARGEST_WEIGHT = 64


class Int8ForCpu(LayerFormat):
    """The Q/DQ pairs that onnxruntime fuses into its integer kernels."""

    name = "int8"
    options: ClassVar[Options] = INT8_OPTIONS
    quantizes_weights = quantizes_activations = True

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        return OperandSpec(IntegerFormat("uint8", 0, 2**bits - 1, bits, asymmetric))

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        whole = symmetric_integers(options.bits)
        most = whole.high + 1 if options.full_range else _LARGEST_WEIGHT
        high, axis = min(whole.high, most), None if options.per_tensor else self.weight_axis(layer, layer.weight.ndim)
        # Its integer Conv, which int8 weights fuse into, takes one zero point for all filters.
        is_by_filter = options.bits > PACKED_BITS and layer.node.op == "Conv" and not options.per_tensor
        asymmetric = options.asymmetric and not is_by_filter
        low = -min(high + 1, most) if asymmetric else -high
        return OperandSpec(replace(whole, low=low, high=high, asymmetric=asymmetric), Granularity(axis))

    def weight_axis(self, layer: Layer, rank: int) -> int | None:
        """The output axis, but for a stack of matrices: the fused MatMul takes one scale for those."""
        return layer.output_axis(rank) if layer.node.op == "Conv" or rank <= 2 else None

    def why_slow(self, layer: Layer) -> str | None:
        has_kernel = layer.node.op != "ConvTranspose" and layer.weight_index == 1
        return None if has_kernel else "onnxruntime has no fast integer kernel for it"

    def quantized_output(self, layer: Layer) -> Tensor | None:
        return fused_output(layer.node) if layer.node.op == "Conv" else None

    def bounds_of(self, tensor: Tensor) -> Bounds:
        """A range past a Clip's would also keep onnxruntime from dropping that Clip, and so from fusing."""
        (low, high), node = gated_range(tensor), tensor.producer
        if node is not None and node.kind == "HardSigmoid":
            high = min(high, 1)
        elif node is not None and node.kind == "Clip" and (top := node.constant(2)) is not None and top.item() > 0:
            high = min(high, top.item())
        return Bounds(low, high, is_lopsided=low > -np.inf or _is_swished(tensor))

    def sites(self, nodes: Sequence[Node], layers: Sequence[Layer], allowed: Allowed) -> Sites:
        """Pairs round each integer kernel, which needs every input and its output quantized."""
        sites = super().sites(nodes, layers, allowed)
        int8 = {layer.node for layer in layers}
        on_the_way: set[Node] = set()
        for node in reversed(nodes):
            passes_on = _has_integer_kernel(node) or node.kind in (*_FUSED_ACTIVATIONS, *COMMUTING_OPS)
            if node in int8 or (passes_on and any(reader in on_the_way for reader in node.outputs[0].readers)):
                on_the_way.add(node)
        for node in nodes:
            operands = set(range(1 if node.kind in ("Resize", "ReduceMean") else len(node.inputs)))
            inputs_quantized = all((node, index) in sites for index in operands - {constant_operand(node)})
            is_kernel = _has_integer_kernel(node) and node in on_the_way and inputs_quantized
            if is_kernel or (node in int8 and node.op == "Conv"):
                result = fused_output(node)
                reads = [(reader, i) for reader in result.readers for i, x in enumerate(reader.inputs) if x is result]
                reads = [(reader, i) for reader, i in reads if reader.kind != "QuantizeLinear"]
                sites.update((site, None) for site in reads if allowed(*site))
        return sites


def _has_integer_kernel(node: Node) -> bool:
    """As it stands, or in the form that `emit` gives it."""
    has_other_form = is_hard_gate(node) or is_spatial_mean(node) or constant_operand(node) is not None
    return node.kind in _INTEGER_KERNELS or has_other_form


def _is_swished(tensor: Tensor) -> bool:
    """Whether a tensor is the result of a hard-swish or a SiLU, perhaps after pooling or a squeeze-and-excite gate."""
    node = tensor.producer
    if node is not None and (node.kind in ("MaxPool", *AVERAGE_POOLS) or is_spatial_mean(node)):
        node = node.inputs[0].producer
    if node is None or node.kind != "Mul":
        return node is not None and node.kind == "HardSwish"
    return any(x.producer is not None and x.producer.kind in ("Sigmoid", "HardSigmoid") for x in node.inputs)


def fused_output(node: Node) -> Tensor:
    """A node's output after the ReLU that an integer kernel applies by saturating."""
    reader = node.outputs[0].only_reader
    return reader.outputs[0] if reader is not None and reader.kind in _FUSED_ACTIVATIONS else node.outputs[0]
