"""The placements of Q/DQ pairs that TensorRT would not fuse into a fast kernel."""

from collections.abc import Iterable, Iterator

from onnxq.graph.attention import attention_of
from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, COMMUTING_OPS, CONVOLUTIONS, LAYER_OPS, as_layer
from onnxq.graph.quantizers import dequantizer_of, operand_dequantizers, quantizer_encoding, unquantized
from onnxq.results.findings import Finding, error, warning
from onnxq.targets.base import Target
from onnxq.targets.formats.tensor_cores import TensorCoreFormat

_FUSED_AFTER_CONVOLUTION = ("BatchNormalization", "Relu", "Sigmoid")
_FLOAT_ONLY = ("LayerNormalization", "Gelu", "Softmax", "Erf")


def placement_findings(model: Model, target: Target) -> Iterator[Finding]:
    """A finding for each pair that is in a fusion's way, and for each that a fusion lacks."""
    for node in model.nodes():
        if node.kind in LAYER_OPS:
            yield from _layer_findings(node, target)
        elif node.kind == "QuantizeLinear":
            yield from _pair_findings(node)
        elif node.kind == "Add":
            yield from _residual_findings(node)
        elif node.kind == "Concat" and _is_quantized_next(node.outputs[0]):
            if _scales_differ(filter(None, map(dequantizer_of, node.inputs))):
                yield warning("concat", node, "its inputs have different scales", "Give them all one")
        elif node.kind in AVERAGE_POOLS and _only_output_is_quantized(node):
            yield warning("pooling", node, "only its output is quantized", "Put a pair on its input too")


def _layer_findings(node: Node, target: Target) -> Iterator[Finding]:
    dequantizers = operand_dequantizers(node)
    encodings = [quantizer_encoding(dequantizer) for dequantizer in dequantizers if dequantizer]
    are_both_quantized = all(dequantizers)
    is_weights_only = any(encoding.is_weights_only for encoding in encodings)
    if are_both_quantized and encodings[0] != encodings[1]:
        names = " and ".join(encoding.name.upper() for encoding in encodings)
        fix = "Give both one format, or leave the input of an INT4 weight in float"
        yield error("mixture", node, f"its operands are {names}, which do not build together", fix)
    elif len(encodings) == 1 and not is_weights_only:
        plain = node.inputs[dequantizers.index(None)]
        yield warning("one-operand", node, f"{plain.name!r} is not quantized, so it runs in float", "Quantize both")
    if not is_weights_only:
        yield from _transposed_weight_findings(node, dequantizers)
    if are_both_quantized:
        layer_format = target.formats.get(encodings[0].name)
        if isinstance(layer_format, TensorCoreFormat):
            yield from _attention_findings(node, layer_format)


def _transposed_weight_findings(node: Node, dequantizers: list[Node | None]) -> Iterator[Finding]:
    for operand, dequantizer in zip(node.inputs, dequantizers, strict=False):
        is_transposed = operand.producer is not None and operand.producer.kind == "Transpose"
        if dequantizer and is_transposed and isinstance(unquantized(dequantizer), Constant):
            fix = "Transpose the weight first; `onnxq quantize` mends this"
            yield warning("weight-transpose", node, "a Transpose stands between its weight's DQ and it", fix)


def _attention_findings(node: Node, layer_format: TensorCoreFormat) -> Iterator[Finding]:
    """A warning if a quantized product is the first of an attention that would not be fused."""
    attention = attention_of(node)
    if attention is None or node is not attention.scores:
        return
    mixing = as_layer(attention.mixing)
    result = layer_format.quantized_output(mixing)
    reason = layer_format.why_unfused(attention, may_be_dynamic=True)
    if not reason and result is not None and not _is_quantized_next(result):
        _, reason = layer_format.fused_with(mixing)
    if reason:
        yield warning("attention", node, reason, "Leave both of its products in float")


def _pair_findings(node: Node) -> Iterator[Finding]:
    tensor = node.inputs[0]
    if isinstance(tensor, Constant):
        return
    quantizers = [reader for reader in tensor.readers if reader.kind == "QuantizeLinear"]
    if node is quantizers[0] and _scales_differ(quantizers):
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
    dequantizers = [node for node in quantizer.outputs[0].readers if node.kind == "DequantizeLinear"]
    return [reader for dequantizer in dequantizers for reader in dequantizer.outputs[0].readers]


def _only_output_is_quantized(node: Node) -> bool:
    return _is_only_read_by_quantizers(node.outputs[0]) and dequantizer_of(node.inputs[0]) is None


def _is_quantized_next(tensor: Tensor) -> bool:
    """Whether only Q nodes read a tensor, perhaps after ops that TensorRT can move a Q through."""
    while (reader := tensor.only_reader) and reader.kind in COMMUTING_OPS:
        tensor = reader.outputs[0]
    return _is_only_read_by_quantizers(tensor)


def _is_only_read_by_quantizers(tensor: Tensor) -> bool:
    if tensor.is_output or not tensor.readers:
        return False
    return all(reader.kind == "QuantizeLinear" for reader in tensor.readers)


def _scales_differ(quantizers: Iterable[Node]) -> bool:
    scales = (node.constant(1) for node in quantizers)
    distinct = {scale.astype("float32").tobytes() for scale in scales if scale is not None}
    return len(distinct) > 1
