"""Recognizing attention's two products: MatMul, perhaps a scale and a mask, Softmax, MatMul."""

from dataclasses import dataclass

from onnxq.graph.ir import Constant, Node, Tensor, upstream_of
from onnxq.graph.layers import QUANTIZER_OPS, RESHAPES, as_layer

_BETWEEN = (*RESHAPES, *QUANTIZER_OPS, "Cast", "Add", "Sub", "Mul", "Div", "Where", "Max", "Clip", "Tanh", "Transpose")
"""The ops that may stand between the Softmax and either product."""
_MOST_STEPS = 10


@dataclass(frozen=True)
class Attention:
    """The two products of an attention, and what decides whether a target fuses it."""

    scores: Node
    """The product of the queries and the keys."""
    softmax: Node
    mixing: Node
    """The product of the probabilities and the values."""
    length: int | None
    """The number of keys, where the graph fixes it."""

    @property
    def zeroes_rows(self) -> bool:
        """Whether its result is multiplied by 0 for the queries that see no key."""
        reader = self.mixing.outputs[0].only_reader
        return reader is not None and _zeroes_rows(reader)

    @property
    def head_sizes(self) -> tuple[int | None, int | None]:
        """The head size of the keys and that of the values, where the graph fixes them."""
        return as_layer(self.scores).depth, self.mixing.inputs[1].dim(-1)


@dataclass(frozen=True)
class Passage:
    """A node that the scores pass on their way to the Softmax."""

    node: Node
    index: int
    """The input that takes them."""

    @property
    def others(self) -> list[Tensor]:
        return [tensor for index, tensor in enumerate(self.node.inputs) if index != self.index]


def attention_of(product: Node) -> Attention | None:
    """The attention that a product of two activations belongs to."""
    if not _is_product(product):
        return None
    softmax = _downstream(product.outputs[0], "Softmax") or _upstream(product.inputs[0], "Softmax")
    if softmax is None:
        return None
    scores = _upstream(softmax.inputs[0], "MatMul")
    mixing = _downstream(softmax.outputs[0], "MatMul")
    if scores is None or mixing is None or not _is_product(mixing) or product not in (scores, mixing):
        return None
    length = softmax.inputs[0].dim(-1) or scores.inputs[1].dim(-1) or mixing.inputs[1].dim(-2)
    return Attention(scores, softmax, mixing, length)


def way_to_softmax(attention: Attention) -> list[Passage]:
    """The nodes between the first product and the Softmax, in order."""
    way: list[Passage] = []
    node = attention.softmax.inputs[0].inputs[0]
    while node is not attention.scores:
        index = next(i for i, tensor in enumerate(node.inputs) if _upstream(tensor, "MatMul") is attention.scores)
        way.insert(0, Passage(node, index))
        node = node.inputs[index].inputs[0]
    return way


def joined_result(attention: Attention) -> Tensor:
    """An attention's result once its heads are joined."""
    tensor = attention.mixing.outputs[0]
    while (reader := tensor.only_reader) and (reader.kind in (*RESHAPES, "Transpose") or _zeroes_rows(reader)):
        tensor = reader.outputs[0]
    return tensor


def _zeroes_rows(node: Node) -> bool:
    """Whether it is the Mul that `prepare` puts in place of an exporter's IsNaN and Where."""
    test = upstream_of(node.inputs[-1], ["Cast"]).producer
    return node.kind == "Mul" and test is not None and test.kind == "GreaterOrEqual"


def _is_product(node: Node) -> bool:
    return node.kind == "MatMul" and not isinstance(node.inputs[1], Constant)


def _downstream(tensor: Tensor, op: str, steps: int = _MOST_STEPS) -> Node | None:
    """A node of this op at most `steps` nodes after a tensor."""
    if not steps:
        return None
    readers = tensor.readers
    for node in readers:
        if node.kind == op:
            return node
        if node.kind in _BETWEEN and len(readers) <= 2:
            found = _downstream(node.outputs[0], op, steps - 1)
            if found:
                return found
    return None


def _upstream(tensor: Tensor, op: str, steps: int = _MOST_STEPS) -> Node | None:
    """A node of this op with at most `steps` nodes between it and a tensor. A MatMul with a weight does not count."""
    node = tensor.producer
    if node is None:
        return None
    if node.kind == op:
        return node if op != "MatMul" or _is_product(node) else None
    if node.kind not in _BETWEEN or not steps:
        return None
    # A reshape's other inputs hold shapes and axes, not values.
    operands = [node.inputs[0]] if node.kind in RESHAPES else node.inputs
    for operand in operands:
        found = _upstream(operand, op, steps - 1)
        if found:
            return found
    return None
