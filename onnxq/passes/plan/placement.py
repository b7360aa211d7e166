"""Deciding which inputs are read through a Q/DQ pair.

Each layer format places the pairs that its own kernels need. The user may ask for more, by naming a tensor, or by
including a node that is no layer.
"""

from collections.abc import Iterable, Sequence

from onnxq.graph.ir import Node
from onnxq.graph.layers import LAYER_OPS, Layer, is_activation
from onnxq.graph.quantizers import dequantizer_of
from onnxq.graph.taps import can_tap
from onnxq.passes.plan.constraints import Constraints
from onnxq.passes.plan.mixtures import Formats
from onnxq.passes.plan.selection import UserChoices
from onnxq.passes.plan.types import Site
from onnxq.targets.base import Target
from onnxq.targets.formats.base import Sites


def place_pairs(
    nodes: Sequence[Node], layers: Sequence[Layer], formats: Formats, constraints: Constraints, target: Target
) -> Sites:
    """The inputs that get a Q/DQ pair, given the layers to quantize."""

    def is_allowed(node: Node, index: int) -> bool:
        tensor = node.inputs[index]
        # Where layers need quantized outputs, the pair before an excluded node belongs to the layer that feeds it.
        if constraints.choices.excludes(node) and not target.quantizes_outputs:
            return False
        if not constraints.allows_scale(tensor.name):
            return False
        return is_activation(tensor) and can_tap(node.graph) and dequantizer_of(tensor) is None

    sites: Sites = {}
    for layer_format in target.formats.values():
        in_this_format = [layer for layer in layers if formats[layer.node] is layer_format]
        if in_this_format:
            sites |= layer_format.sites(nodes, in_this_format, is_allowed)
    for node, index in _requested_sites(constraints.choices):
        if is_allowed(node, index):
            sites[node, index] = None
    return sites


def by_tensor(sites: Iterable[tuple[Node, int]], nodes: Sequence[Node]) -> dict[str, list[Site]]:
    """The sites in the order of the graph, grouped by the name of the tensor that they read."""
    position_of = {node: position for position, node in enumerate(nodes)}

    def graph_order(site: tuple[Node, int]) -> tuple[int, int]:
        node, index = site
        return position_of[node], index

    grouped: dict[str, list[Site]] = {}
    for node, index in sorted(sites, key=graph_order):
        grouped.setdefault(node.inputs[index].name, []).append(Site(node.name, index))
    return grouped


def _requested_sites(choices: UserChoices) -> list[tuple[Node, int]]:
    """The float32 inputs where the user wants a pair that the rules might not place."""
    sites = []
    for node, wanted in choices.nodes.items():
        if wanted and node.kind not in (*LAYER_OPS, "Shape", "Size"):
            # The other float inputs of a Resize are its region and its scales.
            data_inputs = 1 if node.kind == "Resize" else len(node.inputs)
            sites += [(node, index) for index in range(data_inputs)]
    for tensor, wanted in choices.tensors.items():
        if wanted:
            for node in tensor.readers:
                sites += [(node, index) for index, operand in enumerate(node.inputs) if operand is tensor]
    return [(node, index) for node, index in sites if node.inputs[index].dtype == "float32"]
