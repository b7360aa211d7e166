"""Which positions of a tensor reach the outputs. The others should not decide its range."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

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


def padding_mask(model: Model, batches: Iterable[Batch], runtime: Runtime) -> str | None:
    """An input of 0s and 1s such that the outputs stay the same whatever the other inputs hold where it is 0."""
    if len(model.graph.inputs) < 2:
        return None
    runner = None
    for tensor in model.graph.inputs:
        if tensor.rank not in (2, None) or tensor.dtype is None:
            continue
        padded = [batch for batch in batches if _looks_like_mask(batch.feed[tensor.name])]
        if not padded:
            continue
        runner = runner or runtime.open(model, optimized=False)
        if all(_ignores_padding(runner, batch, tensor.name) for batch in padded[:_TRIED_RUNS]):
            return tensor.name
    return None


def _looks_like_mask(values: Array) -> bool:
    return values.ndim == 2 and np.array_equal(np.unique(values), (0, 1))


def _ignores_padding(runner: Runner, batch: Batch, mask_name: str) -> bool:
    """Whether the float outputs stay the same when the padding is overwritten."""
    changed = _with_other_padding(batch, mask_name)
    try:
        before = runner.run(batch.feed)
        after = runner.run(batch.feed | changed)
    except Error:
        return False
    floats = [name for name, values in before.items() if isinstance(values, np.ndarray) and values.dtype.kind == "f"]
    if not changed or not floats:
        return False
    return all(_are_close(before[name], after[name]) for name in floats)


def _with_other_padding(batch: Batch, mask_name: str) -> dict[str, Array]:
    """The inputs that change when their padding is overwritten with their last real token."""
    mask = batch.feed[mask_name]
    changed = {}
    for name, values in batch.feed.items():
        if name != mask_name and isinstance(values, np.ndarray) and values.shape[:2] == mask.shape:
            overwritten = values.copy()
            overwritten[mask == 0] = values[mask != 0][-1]
            if not np.array_equal(overwritten, values):
                changed[name] = overwritten
    return changed


def _are_close(before: Array, after: Array) -> bool:
    return before.shape == after.shape and np.allclose(before, after, rtol=1e-4, atol=1e-5)
