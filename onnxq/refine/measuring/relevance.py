"""Which positions of a tensor reach the outputs. The others should not decide its range."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxq.data.batch import Batch
from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.numerics.arrays import Array

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Max")
_ELEMENTWISE = (*_ARITHMETIC, "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "Cast")


@dataclass(frozen=True)
class Relevance:
    """The positions that reach the outputs: not padding, and not the tokens that nothing reads."""

    mask: str | None = None
    """An input that is 0 at padding."""
    tokens: Mapping[str, int] = field(default_factory=dict)
    """Tensors of which only one index along axis 1 is ever read, as a classifier reads its first token."""

    def __bool__(self) -> bool:
        return bool(self.mask or self.tokens)

    def select(self, name: str, values: Array, batch: Batch) -> Array:
        """A tensor's values at the positions that count, or all its values if those cannot be told."""
        if name in self.tokens and values.ndim == 3:
            return values[:, self.tokens[name]]
        mask = batch.feed[self.mask] if self.mask else None
        if mask is None or mask.ndim != 2 or not mask.any():
            return values
        # A square tensor may be attention's scores, or have its tokens on the other axis.
        if values.ndim == 3 and values.shape[:2] == mask.shape and values.shape[1] != values.shape[2]:
            return values[mask != 0]
        if values.ndim == 2 and mask.size > 1 and len(values) == mask.size:
            return values[mask.reshape(-1) != 0]
        return values


def single_tokens(model: Model) -> dict[str, int]:
    """The tensors of which only one token is ever read, each with that token's index."""
    tokens: dict[Tensor, int] = {}
    for node in reversed(model.graph.nodes):
        for tensor in node.inputs:
            if isinstance(tensor, Constant) or tensor.rank not in (3, None) or tensor.is_output:
                continue
            read = {_token_read(reader, tensor, tokens) for reader in tensor.readers}
            token = read.pop() if len(read) == 1 else None
            if token is not None:
                tokens[tensor] = token
    return {tensor.name: token for tensor, token in tokens.items() if tensor.dim(1) != 1}


def _token_read(node: Node, tensor: Tensor, tokens: Mapping[Tensor, int]) -> int | None:
    """The one token of a tensor that a node needs, or None if it may need several."""
    if node.kind == "Gather" and node.attrs.get("axis") == 1 and node.inputs[0] is tensor:
        index = node.constant(1)
        if index is not None and index.size == 1 and index.item() in (0, -1):
            return int(index.item())
        return None
    return tokens.get(node.outputs[0]) if _keeps_tokens_apart(node) else None


def _keeps_tokens_apart(node: Node) -> bool:
    """Whether each token of its output depends only on the same token of its inputs."""
    if node.kind in ("ReduceMean", "ReduceMax"):
        axes = node.attrs.get("axes", node.constant(1))
        return axes is not None and list(axes) in ([-1], [2])
    if node.kind == "LayerNormalization":
        return node.attrs.get("axis", -1) in (-1, 2)
    if node.kind == "MatMul":
        weight = node.constant(1)
        return weight is not None and weight.ndim == 2
    return node.kind in _ELEMENTWISE
