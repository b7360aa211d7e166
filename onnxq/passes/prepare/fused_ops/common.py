"""What the writers of several fused ops need."""

from collections.abc import Iterable

from onnxq.graph.ir import Tensor
from onnxq.graph.replacing import Replacement


def any_used(outputs: Iterable[Tensor]) -> bool:
    """Whether a node reads one of these optional outputs, or a graph returns one."""
    return any(tensor.name and (tensor.outputs or tensor.is_output) for tensor in outputs)


def token_positions(add: Replacement, tokens: Tensor) -> Tensor:
    """0, 1, 2 and so on, for each token of a tensor of shape [batch, tokens, ...]."""
    length = add("Gather", add("Shape", tokens), 1)
    return add("Range", 0, length, 1)
