"""Which positions of a tensor reach the outputs. The others should not decide its range."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from onnxq.data.batch import Batch
from onnxq.errors import Error
from onnxq.graph.ir import Constant, Model, Node, Tensor
from onnxq.numerics.arrays import Array
from onnxq.runtime.runner import Runner
from onnxq.runtime.session import Runtime

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Max")
_ELEMENTWISE = (*_ARITHMETIC, "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "Cast")
_TRIED_RUNS = 3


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
        if name in self.tokens and values.ndim == 3:
            return values[:, self.tokens[name]]
        mask = batch.feed[self.mask] if self.mask else None
        if mask is not None and mask.ndim == 2 and mask.any():
            if values.ndim == 3 and values.shape[:2] == mask.shape and values.shape[1] != values.shape[2]:
                return values[mask != 0]
            if values.ndim == 2 and len(values) == mask.size > 1:
                return values[mask.reshape(-1) != 0]
        return values


def single_tokens(model: Model) -> dict[str, int]:
    """The tensors of which only one token is ever read, each with that token's index."""
    tokens: dict[Tensor, int] = {}
    for node in reversed(model.graph.nodes):
        for tensor in node.inputs:
            if not isinstance(tensor, Constant) and tensor.rank in (3, None) and not tensor.is_output:
                read = {_token_read(reader, tensor, tokens) for reader in tensor.readers}
                if len(read) == 1 and (token := read.pop()) is not None:
                    tokens[tensor] = token
    return {tensor.name: token for tensor, token in tokens.items() if tensor.dim(1) != 1}


def _token_read(node: Node, tensor: Tensor, tokens: Mapping[Tensor, int]) -> int | None:
    if node.kind == "Gather" and node.attrs.get("axis") == 1 and node.inputs[0] is tensor:
        index = node.constant(1)
        return int(index.item()) if index is not None and index.size == 1 and index.item() in (0, -1) else None
    if node.kind in ("ReduceMean", "ReduceMax"):
        axes = node.attrs.get("axes", node.constant(1))
        by_position = axes is not None and list(axes) in ([-1], [2])
    elif node.kind == "LayerNormalization":
        by_position = node.attrs.get("axis", -1) in (-1, 2)
    else:
        weight = node.constant(1) if node.kind == "MatMul" else None
        by_position = node.kind in _ELEMENTWISE or (weight is not None and weight.ndim == 2)
    return tokens.get(node.outputs[0]) if by_position else None


def padding_mask(model: Model, batches: Iterable[Batch], runtime: Runtime) -> str | None:
    """An input of 0s and 1s such that the outputs stay the same whatever the other inputs hold where it is 0."""
    if len(model.graph.inputs) < 2:
        return None
    session = None
    for name in [tensor.name for tensor in model.graph.inputs if tensor.rank in (2, None) and tensor.dtype is not None]:
        padded = [x for x in batches if x.feed[name].ndim == 2 and np.array_equal(np.unique(x.feed[name]), (0, 1))]
        if padded:
            session = session or runtime.open(model, optimized=False)
            if all(_ignores_padding(session, batch, name) for batch in islice(padded, _TRIED_RUNS)):
                return name
    return None


def _ignores_padding(session: Runner, batch: Batch, name: str) -> bool:
    mask = batch.feed[name]
    changed: dict[str, Array] = {}
    for other, values in batch.feed.items():
        if other != name and isinstance(values, np.ndarray) and values.shape[:2] == mask.shape:
            swapped = values.copy()
            swapped[mask == 0] = values[mask != 0][-1]
            changed |= {} if np.array_equal(swapped, values) else {other: swapped}
    try:
        before, after = session.run(batch.feed), session.run(batch.feed | changed)
    except Error:
        return False
    floats = [key for key, values in before.items() if isinstance(values, np.ndarray) and values.dtype.kind == "f"]
    same = (before[x].shape == after[x].shape and np.allclose(before[x], after[x], 1e-4, 1e-5) for x in floats)
    return bool(changed and floats) and all(same)
