"""Which format each layer and each shared scale has, where a recipe or a source has several."""

from collections.abc import Collection, Mapping, Sequence

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Node
from onnxq.graph.layers import Layer
from onnxq.graph.quantizers import dequantizer_of, quantizer_format
from onnxq.targets.base import Target
from onnxq.targets.formats.base import LayerFormat, Sites


def format_for(layer: Layer, wanted: str, target: Target) -> LayerFormat:
    """The format that the recipe wants, unless the source's own quantizers have decided it."""
    own = list(filter(None, map(dequantizer_of, layer.node.inputs[:2])))
    if not own and target.formats[wanted].quantizes_activations:  # a tensor's other readers share its scale
        own = [x for index in layer.data_indices for x in layer.node.inputs[index].readers if x.op == "QuantizeLinear"]
    return target.formats[quantizer_format(own[-1]) if own else wanted]


def group_formats(
    groups: Sequence[Sequence[str]], layers: Sequence[Layer], formats: Mapping[Node, LayerFormat], usual: LayerFormat
) -> list[LayerFormat]:
    """For each group of tensors that share a scale, the format of the layers that read them, or else `usual`."""
    readers: dict[str, list[Node]] = {}
    for layer in layers:
        for node, index in formats[layer.node].entry_sites(layer):
            readers.setdefault(node.inputs[index].name, []).append(layer.node)
    found = []
    for group in groups:
        examples = {formats[node]: node.name for name in group for node in readers.get(name, ())}
        if len(examples) > 1:
            layers_named = " and ".join(f"{name!r} is {one.name.upper()}" for one, name in examples.items())
            raise Error(
                f"got two formats for {quoted(group, 3)}, which has one quantizer for all of its layers: "
                f"{layers_named}. Give them one format"
            )
        found.append(next(iter(examples), usual))
    return found


def require_float_inputs(layers: Collection[Layer], sites: Sites, target: Target) -> None:
    """Refuse a pair on the input of a layer that quantizes only its weight, where the target cannot build that."""
    for layer in layers if target.is_tensorrt else ():
        if (layer.node, 0) in sites:
            raise Error(
                f"{layer.node.name!r} would have an INT4 weight and a quantized input, which TensorRT cannot build. "
                f"Leave {layer.data.name!r} in float, or give the layer the format int8 or fp8"
            )
