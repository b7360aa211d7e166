"""The strided convolutions that turn a waveform into frames, before a model's products.

Loud and quiet moments are a thousand times apart there, and one scale for a whole tensor keeps only the loud ones. A
convolution cannot have per-token scales, as each output reads several moments.
"""

from collections.abc import Sequence

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.layers import LAYER_OPS

WAVEFORM_FRONT = "it turns a waveform into frames, whose loudness varies too much for one scale"


def waveform_front(nodes: Sequence[Node]) -> set[Node]:
    """The run of strided 1-D convolutions from one channel on. Empty unless it has several, and products follow."""
    front: set[Node] = set()
    after_front: set[Tensor] = set()
    after_other_layer: set[Tensor] = set()
    has_later_product = False
    for node in nodes:
        follows_front = not after_front.isdisjoint(node.inputs)
        follows_other = not after_other_layer.isdisjoint(node.inputs)
        if _is_strided_1d(node) and not follows_other and (follows_front or node.inputs[1].dim(1) == 1):
            front.add(node)
        if node in front or follows_front:
            after_front.update(node.outputs)
        if follows_other or (node.kind in LAYER_OPS and node not in front):
            after_other_layer.update(node.outputs)
        has_later_product |= follows_front and node.kind in ("MatMul", "Gemm")
    return front if len(front) > 1 and has_later_product else set()


def _is_strided_1d(node: Node) -> bool:
    strides = node.attrs.get("strides", [1])
    return node.kind == "Conv" and len(strides) == 1 and strides[0] > 1 and node.attrs.get("group", 1) == 1
