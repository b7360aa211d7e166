"""Which format each layer and each shared scale has. The overrides, or the source's own Q/DQ nodes, may mix several."""

from collections.abc import Collection, Mapping, Sequence

from onnxq.errors import Error, quoted
from onnxq.graph.encodings import INT8_ENCODING
from onnxq.graph.ir import Node
from onnxq.graph.layers import LAYER_OPS, Layer, as_layer
from onnxq.graph.quantizers import dequantizer_of, quantizer_encoding
from onnxq.options.settings import Settings
from onnxq.passes.plan.selection import UserChoices
from onnxq.targets import target_named
from onnxq.targets.base import Target
from onnxq.targets.formats.base import LayerFormat, Sites

Formats = Mapping[Node, LayerFormat]
"""The format that each layer has if it is quantized."""


def layer_formats(nodes: Sequence[Node], choices: UserChoices, settings: Settings) -> Formats:
    """The format of each layer among the nodes."""
    target = target_named(settings.target)
    formats = {}
    for node in nodes:
        if node.kind in LAYER_OPS:
            wanted = choices.formats.get(node, settings.format)
            formats[node] = _format_for(as_layer(node), wanted, target)
    return formats


def _format_for(layer: Layer, wanted: str, target: Target) -> LayerFormat:
    """The format that the user wants, unless the source's own quantizers have decided it."""
    dequantizers = [dequantizer_of(tensor) for tensor in layer.node.inputs[:2]]
    existing = [node for node in dequantizers if node is not None]
    if not existing and target.formats[wanted].quantizes_activations:
        # If the source quantizes the input for another reader, this layer will share that scale.
        for index in layer.data_indices:
            existing += [node for node in layer.node.inputs[index].readers if node.op == "QuantizeLinear"]
    name = wanted
    if existing:
        encoding = quantizer_encoding(existing[-1])
        # A layer with quantizers of another type, such as int16, keeps them, and is completed by INT8's rules.
        name = encoding.name if encoding.is_supported else INT8_ENCODING.name
    return target.formats[name]


def group_formats(
    groups: Sequence[Sequence[str]], layers: Sequence[Layer], formats: Formats, settings: Settings
) -> list[LayerFormat]:
    """For each group of tensors that share a scale, the format of the layers that read them."""
    readers: dict[str, list[Node]] = {}
    for layer in layers:
        for node, index in formats[layer.node].entry_sites(layer):
            readers.setdefault(node.inputs[index].name, []).append(layer.node)

    default = _default_activation_format(settings)
    found = []
    for group in groups:
        reader_by_format = {formats[node]: node.name for name in group for node in readers.get(name, ())}
        if len(reader_by_format) > 1:
            examples = [f"{name!r} is {layer_format.name.upper()}" for layer_format, name in reader_by_format.items()]
            raise Error(
                f"got two formats for {quoted(group, 3)}, which has one quantizer for all of its layers: "
                f"{' and '.join(examples)}. Give them one format"
            )
        found.append(next(iter(reader_by_format), default))
    return found


def _default_activation_format(settings: Settings) -> LayerFormat:
    """The format of an activation that no quantized layer reads."""
    for layer_format in settings.formats:
        if layer_format.quantizes_activations:
            return layer_format
    return target_named(settings.target).formats["int8"]


def require_float_inputs(weight_only: Collection[Layer], sites: Sites, target: Target) -> None:
    """Refuse a Q/DQ pair on the input of a layer that quantizes only its weight. TensorRT cannot build that."""
    if not target.is_tensorrt:
        return
    for layer in weight_only:
        if (layer.node, 0) in sites:
            raise Error(
                f"{layer.node.name!r} would have an INT4 weight and a quantized input, which TensorRT cannot build. "
                f"Leave {layer.data.name!r} in float, or give the layer the format int8 or fp8"
            )
