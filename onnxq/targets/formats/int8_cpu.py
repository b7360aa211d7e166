"""INT8 for onnxruntime's CPU provider: uint8 activations, and pairs on both sides of each integer kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from onnxq.graph.encodings import INT8_ENCODING
from onnxq.graph.gating import gated_range, is_hard_gate
from onnxq.graph.integer_forms import constant_operand, is_spatial_mean
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, COMMUTING_OPS, Layer
from onnxq.numerics.bounds import Bounds
from onnxq.numerics.integer_format import PACKED_BITS, IntegerFormat, symmetric_integers
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats.base import Allowed, LayerFormat, Options, Sites, WeightOptions, sites_reading
from onnxq.targets.formats.int8 import INT8_OPTIONS
from onnxq.targets.formats.thin_front import THIN_FRONT, is_in_thin_front

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_INTEGER_KERNELS = ("Add", "Mul", "Concat", "MaxPool", "Resize", "Sigmoid", "LeakyRelu", *AVERAGE_POOLS)
# Without VNNI, u8 x s8 kernels add two products in 16 bits: 2 * 255 * 64 is under 32,767.
_LARGEST_WEIGHT = 64


class Int8ForCpu(LayerFormat):
    """The Q/DQ pairs that onnxruntime fuses into its integer kernels."""

    name = "int8"
    encoding = INT8_ENCODING
    options: ClassVar[Options] = INT8_OPTIONS
    quantizes_weights = True
    quantizes_activations = True
    has_per_token_scales = True

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        return OperandSpec(IntegerFormat("uint8", 0, 2**bits - 1, bits, asymmetric))

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        integers = symmetric_integers(options.bits)
        is_unsigned = _wants_unsigned(layer, options) and integers.high > _LARGEST_WEIGHT
        largest_magnitude = integers.high + 1 if options.full_range or is_unsigned else _LARGEST_WEIGHT
        # onnxruntime's integer Conv, which int8 weights fuse into, takes one zero point for all filters.
        shares_zero_point = options.bits > PACKED_BITS and layer.node.op == "Conv" and not options.per_tensor
        asymmetric = options.asymmetric and not shares_zero_point
        high = min(integers.high, largest_magnitude)
        low = -min(high + 1, largest_magnitude) if asymmetric else -high
        axis = None if options.per_tensor else self.weight_axis(layer, layer.weight.ndim)
        levels = replace(integers, low=low, high=high, asymmetric=asymmetric, is_stored_unsigned=is_unsigned)
        return OperandSpec(levels, Granularity(axis))

    def weight_axis(self, layer: Layer, rank: int) -> int | None:
        """The output axis, except for a stack of matrices, for which the fused MatMul takes only one scale."""
        return layer.output_axis(rank) if layer.node.op == "Conv" or rank <= 2 else None

    def why_slow(self, layer: Layer) -> str | None:
        has_kernel = layer.node.op != "ConvTranspose" and layer.weight_index == 1
        if not has_kernel:
            return "onnxruntime has no fast integer kernel for it"
        return THIN_FRONT if is_in_thin_front(layer) else None

    def quantized_output(self, layer: Layer) -> Tensor | None:
        return fused_output(layer.node) if layer.node.op == "Conv" else None

    def bounds_of(self, tensor: Tensor) -> Bounds:
        """What the gates after a tensor can tell apart, and what a HardSigmoid or a Clip before it can give.

        A range past a Clip's would also keep onnxruntime from dropping that Clip, and so from fusing.
        """
        low, high = gated_range(tensor)
        node = tensor.producer
        if node is not None and node.kind == "HardSigmoid":
            high = min(high, 1)
        elif node is not None and node.kind == "Clip":
            clip_max = node.constant(2)
            if clip_max is not None and clip_max.item() > 0:
                high = min(high, clip_max.item())
        return Bounds(low, high, is_lopsided=low > -np.inf or _is_swished(tensor))

    def sites(self, nodes: Sequence[Node], layers: Sequence[Layer], allowed: Allowed) -> Sites:
        """Pairs round each integer kernel, which needs every input and its output quantized."""
        sites = super().sites(nodes, layers, allowed)
        layer_nodes = {layer.node for layer in layers}
        leads_to_layer = _integer_paths_to(layer_nodes, nodes)
        for node in nodes:
            if node in leads_to_layer:
                sites |= {site: None for site in _gates_of_integer_tensors(node, sites) if allowed(*site)}
            is_convolution = node in layer_nodes and node.op == "Conv"
            is_other_kernel = node in leads_to_layer and _has_integer_kernel(node) and _reads_only_pairs(node, sites)
            if not is_convolution and not is_other_kernel:
                continue
            for reader, index in sites_reading(fused_output(node)):
                if reader.kind != "QuantizeLinear" and allowed(reader, index):
                    sites[reader, index] = None
        return sites


def _wants_unsigned(layer: Layer, options: WeightOptions) -> bool:
    """A product's u8 x u8 kernel is slower than its u8 x s8 one, but saturates on no CPU."""
    return options.prefers_accuracy and not options.full_range and layer.node.op in ("Gemm", "MatMul")


def _integer_paths_to(layer_nodes: set[Node], nodes: Sequence[Node]) -> set[Node]:
    """The layers, and the nodes that lead to one through nothing but ops that can run on integers."""
    found: set[Node] = set()
    for node in reversed(nodes):
        takes_integers = _has_integer_kernel(node) or node.kind in (*_FUSED_ACTIVATIONS, *COMMUTING_OPS)
        if node in layer_nodes or (takes_integers and not found.isdisjoint(node.outputs[0].readers)):
            found.add(node)
    return found


def _gates_of_integer_tensors(node: Node, sites: Sites) -> list[tuple[Node, int]]:
    """The gate that a Mul applies to a quantized tensor. A float one would have that whole tensor converted."""
    if node.kind != "Mul":
        return []
    gates = [index for index, tensor in enumerate(node.inputs) if _is_gate(tensor)]
    return [(node, index) for index in gates if (node, 1 - index) in sites]


def _is_gate(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.kind in ("Sigmoid", "HardSigmoid")


def _reads_only_pairs(node: Node, sites: Sites) -> bool:
    """Whether each input that holds an activation has a pair."""
    count = 1 if node.kind in ("Resize", "ReduceMean") else len(node.inputs)  # their others are sizes and axes
    constant_index = constant_operand(node)
    return all((node, index) in sites for index in range(count) if index != constant_index)


def _has_integer_kernel(node: Node) -> bool:
    """Whether onnxruntime has an integer kernel for a node, either as it is or in the form that `emit` gives it."""
    has_other_form = is_hard_gate(node) or is_spatial_mean(node) or constant_operand(node) is not None
    return node.kind in _INTEGER_KERNELS or has_other_form


def _is_swished(tensor: Tensor) -> bool:
    """Whether a tensor is the result of a hard-swish or a SiLU, perhaps after pooling or a squeeze-and-excite gate."""
    node = tensor.producer
    if node is not None and (node.kind in ("MaxPool", *AVERAGE_POOLS) or is_spatial_mean(node)):
        node = node.inputs[0].producer
    if node is None:
        return False
    if node.kind != "Mul":
        return node.kind == "HardSwish"
    return any(map(_is_gate, node.inputs))


def fused_output(node: Node) -> Tensor:
    """A node's output after the ReLU that an integer kernel applies by saturating."""
    reader = node.outputs[0].only_reader
    return reader.outputs[0] if reader is not None and reader.kind in _FUSED_ACTIVATIONS else node.outputs[0]
