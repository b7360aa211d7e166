"""The front of a mobile CNN, where a CPU is faster in float.

Its convolutions have few channels and large images. Rescaling each result to uint8 then takes longer than the integer
products save, and the float kernels apply the activations for nothing.
"""

from collections.abc import Callable, Iterable

from onnxq.graph.ir import Node
from onnxq.graph.layers import Layer, as_layer
from onnxq.graph.linear import channel_counts

THIN_FRONT = "it is in the thin front of a CNN, which is faster in float"
_LEAST_WORK = 48  # multiply-adds for each value read or written. ResNet's first layer has 140, and MobileNet's 22
_MOST_NODES = 512  # bounds each search


def is_in_thin_front(layer: Layer) -> bool:
    """Whether it is among the thin convolutions before the first thick one, and one of those is depthwise."""
    node = layer.node
    if node.op != "Conv" or _is_thick(node):
        return False
    before = _up_to_thick_layers(node, _producers)
    if any(map(_is_thick, before)):
        return False
    after = _up_to_thick_layers(node, _readers)
    return any(map(_is_thick, after)) and any(map(_is_depthwise, [*before, *after]))


def _is_depthwise(node: Node) -> bool:
    return node.kind == "Conv" and node.attrs.get("group", 1) > 1 and node.inputs[1].dim(1) == 1


def _is_thick(node: Node) -> bool:
    if node.kind != "Conv":
        return False
    layer = as_layer(node)
    return layer.weight_index is not None and layer.weight.size >= _LEAST_WORK * sum(channel_counts(layer))


def _up_to_thick_layers(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The node, and those that it reaches in one direction without going past a thick layer."""
    found = [start]
    seen = {start}
    for node in found:
        if not _is_thick(node) and len(found) < _MOST_NODES:
            new = [other for other in dict.fromkeys(neighbours(node)) if other not in seen]
            found += new
            seen.update(new)
    return found


def _producers(node: Node) -> list[Node]:
    return [tensor.producer for tensor in node.inputs if tensor.producer is not None]


def _readers(node: Node) -> list[Node]:
    return [reader for tensor in node.outputs for reader in tensor.readers]
