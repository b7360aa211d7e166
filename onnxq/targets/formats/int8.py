"""INT8 for TensorRT: symmetric pairs on the inputs of layers, and wherever else they let a kernel fuse."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from onnxq.graph.attention import Attention, attention_of, joined_result
from onnxq.graph.encodings import INT8_ENCODING
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, COMMUTING_OPS, CONVOLUTIONS, LAYER_OPS, Layer
from onnxq.graph.linear import channel_counts
from onnxq.graph.shapes import shapes_conflict
from onnxq.numerics.integer_format import INT8, symmetric_integers
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.targets.formats.base import Allowed, Options, Sites, WeightOptions, sites_reading, unquantized_operands
from onnxq.targets.formats.tensor_cores import TensorCoreFormat

INT8_OPTIONS: Options = dict.fromkeys(
    """method percentile kl_variant global_scale refine static_scales max_float remainder weights weight_scale
    per_tensor_weights refresh_weight_scales include quantize_tensor all_tensors asymmetric full_range_weights
    prefer weight_bits activation_bits amax""".split()  # noqa: SIM905
)
_HEAD_SIZES = (16, 32, 64)
_LONGEST = 512
_UNQUANTIZED_RESULT = "attention is fused in INT8 only where its result is quantized too"
_LEAST_GROUP = 4


class Int8(TensorCoreFormat):
    """INT8 activations and weights in TensorRT 10, 11 and RTX."""

    name = "int8"
    encoding = INT8_ENCODING
    has_per_token_scales = True
    options: ClassVar[Options] = INT8_OPTIONS

    def activation_spec(self, bits: int, asymmetric: bool) -> OperandSpec:
        return OperandSpec(INT8)

    def weight_spec(self, layer: Layer, options: WeightOptions) -> OperandSpec:
        axis = None if options.per_tensor else self.weight_axis(layer, layer.weight.ndim)
        return OperandSpec(symmetric_integers(options.bits), Granularity(axis))

    def why_unfused(self, attention: Attention, may_be_dynamic: bool = False) -> str | None:
        if None in attention.head_sizes and attention.length is not None and not may_be_dynamic:
            return "attention whose head size the graph does not fix"
        for size in attention.head_sizes:
            if size and size not in _HEAD_SIZES:
                return f"attention with heads of {size} is fused only in FP16"
        may_be_too_long = not may_be_dynamic if attention.length is None else attention.length > _LONGEST
        if may_be_too_long:
            return f"attention whose sequence may be over {_LONGEST} is fused only in FP16"
        if attention.zeroes_rows:
            return "attention that zeroes its wholly masked rows is fused only in FP16"
        return _UNQUANTIZED_RESULT if joined_result(attention).is_output else None

    def fused_with(self, layer: Layer) -> tuple[list[Node], str]:
        attention = attention_of(layer.node)
        if attention is None:
            return [], ""
        readers = [node for node in joined_result(attention).readers if node.kind in LAYER_OPS]
        return [attention.scores, attention.mixing, *readers], _UNQUANTIZED_RESULT

    def quantized_output(self, layer: Layer) -> Tensor | None:
        """An attention's result, as its fused kernel writes only INT8."""
        attention = attention_of(layer.node)
        return joined_result(attention) if attention is not None and layer.node is attention.mixing else None

    def sites(self, nodes: Sequence[Node], layers: Sequence[Layer], allowed: Allowed) -> Sites:
        """The layers' inputs, attention's results, skip connections, and the inputs of some pools and Concats."""
        sites = super().sites(nodes, layers, allowed)
        for result in filter(None, map(self.quantized_output, layers)):
            for reader, index in sites_reading(result):
                if reader.kind not in (*LAYER_OPS, "QuantizeLinear") and allowed(reader, index):
                    sites[reader, index] = None
        # What training has quantized keeps the placement that it was trained with.
        convolutions = {layer.node for layer in layers if layer.node.op in CONVOLUTIONS and unquantized_operands(layer)}
        depths = _depths(nodes)
        for node in reversed(nodes):
            wanted: Sequence[int] = ()
            if node.kind == "Add":
                wanted = _skip_input(node, convolutions, depths)
            elif node.kind in (*AVERAGE_POOLS, "Concat") and _is_only_read_quantized(node.outputs[0], sites):
                wanted = range(len(node.inputs))
            for index in wanted:
                if allowed(node, index):
                    sites[node, index] = None
        return sites


class Int8ForTensorRT8(Int8):
    """INT8 in TensorRT 8.6, which fuses less."""

    has_per_token_scales = False

    def why_slow(self, layer: Layer) -> str | None:
        is_grouped_transpose = layer.node.op == "ConvTranspose" and layer.groups > 1
        if is_grouped_transpose and min(channel_counts(layer)) < layer.groups * _LEAST_GROUP:
            return f"TensorRT 8 has no INT8 ConvTranspose with under {_LEAST_GROUP} channels in a group"
        return super().why_slow(layer)

    def weight_axis(self, layer: Layer, rank: int) -> int | None:
        return None if layer.node.op == "ConvTranspose" else layer.output_axis(rank)


def _is_only_read_quantized(tensor: Tensor, sites: Collection[tuple[Node, int]]) -> bool:
    """Whether every path from a tensor reaches a pair, through nothing but ops that commute with one."""
    pending = [tensor]
    while pending:
        tensor = pending.pop()
        if tensor.is_output or not tensor.readers:
            return False
        for reader, index in sites_reading(tensor):
            if (reader, index) in sites:
                continue
            if reader.kind not in COMMUTING_OPS:
                return False
            pending.append(reader.outputs[0])
    return True


def _skip_input(add: Node, convolutions: Collection[Node], depths: dict[Node, int]) -> Sequence[int]:
    """The input of a residual Add that does not come from the convolution that the Add fuses with."""
    first, second = add.inputs
    if first is second or shapes_conflict(first.shape, second.shape):
        return ()
    fusing_depths = {}
    for index, tensor in enumerate(add.inputs):
        node = tensor.producer
        if node is not None and node.kind == "BatchNormalization" and node.inputs[0].only_reader is node:
            node = node.inputs[0].producer
        if node is not None and node in convolutions and tensor.only_reader is add and node.graph is add.graph:
            fusing_depths[index] = depths[node]
    if not fusing_depths:
        return ()
    # Of two convolutions the deeper one is the main path, and the other projects the skip.
    main_input = max(fusing_depths, key=lambda index: fusing_depths[index])
    return [1 - main_input]


def _depths(nodes: Sequence[Node]) -> dict[Node, int]:
    """The number of nodes on the longest path that ends in each node."""
    depths: dict[Node, int] = {}
    for node in nodes:
        producers = [tensor.producer for tensor in node.inputs if tensor.producer is not None]
        depths[node] = 1 + max((depths.get(producer, 0) for producer in producers), default=0)
    return depths
