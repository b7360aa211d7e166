"""The tensors of which only one token is ever read, as a classifier reads only the first of its last block."""

from collections.abc import Callable, Mapping

import numpy as np

from onnxq.graph.ir import Constant, Model, Node, Tensor

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Max")
_ELEMENTWISE = (*_ARITHMETIC, "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "Cast")


def single_tokens(model: Model) -> dict[str, int]:
    """Those tensors, each with its token's index along axis 1."""
    tokens = _tokens_read(model, _keeps_tokens_apart)
    return {tensor.name: token for tensor, token in tokens.items() if tensor.dim(1) != 1}


def skip_unread_tokens(model: Model) -> None:
    """Take the one token out before the layers that need no other, in place. The outputs stay the same."""
    tokens = _tokens_read(model, _can_take_one_token)
    nodes = [node for node in model.graph.nodes if node.outputs[0] in tokens and _can_take_one_token(node)]
    if not any(node.kind == "MatMul" for node in nodes):
        return

    narrowed = {node.outputs[0] for node in nodes}
    picked: dict[tuple[Tensor, int], Tensor] = {}
    for node in nodes:
        result = node.outputs[0]
        token = tokens[result]
        for index, tensor in enumerate(node.inputs):
            if tensor.rank != 3 or tensor in narrowed:
                continue
            if (tensor, token) not in picked:
                picked[tensor, token] = _pick(model, tensor, token)
            node.set_input(index, picked[tensor, token])
        result.shape = _shape_of_one_token(result)
    model.tidy()


def _pick(model: Model, tensor: Tensor, token: int) -> Tensor:
    one = model.variable(f"{tensor.name}_token", tensor.dtype, _shape_of_one_token(tensor))
    one.origin = tensor.origin or tensor.name
    return model.add(model.graph, "Gather", [tensor, np.array([token], np.int64)], one, axis=1)


def _shape_of_one_token(tensor: Tensor) -> list[int | str | None]:
    assert tensor.shape is not None
    batch, _, channels = tensor.shape
    return [batch, 1, channels]


def _tokens_read(model: Model, passes: Callable[[Node], bool]) -> dict[Tensor, int]:
    """The tensors from which every way leads, through nodes that `passes` accepts, to a Gather of the same token."""
    tokens: dict[Tensor, int] = {}
    for node in reversed(model.graph.nodes):
        for tensor in node.inputs:
            if isinstance(tensor, Constant) or tensor.rank not in (3, None) or tensor.is_output:
                continue
            read = {_token_read(reader, tensor, tokens, passes) for reader in tensor.readers}
            token = read.pop() if len(read) == 1 else None
            if token is not None:
                tokens[tensor] = token
    return tokens


def _token_read(node: Node, tensor: Tensor, tokens: Mapping[Tensor, int], passes: Callable[[Node], bool]) -> int | None:
    """The one token of a tensor that a node needs, or None if it may need several."""
    if node.kind == "Gather" and node.attrs.get("axis") == 1 and node.inputs[0] is tensor:
        index = node.constant(1)
        if index is not None and index.size == 1 and index.item() in (0, -1):
            return int(index.item())
        return None
    return tokens.get(node.outputs[0]) if passes(node) else None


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


def _can_take_one_token(node: Node) -> bool:
    """Whether it also surely has its tokens on axis 1 of each operand, and nothing reads the shape of its result."""
    if not _keeps_tokens_apart(node) or len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    operands = node.inputs[:1] if node.kind == "MatMul" else [tensor for tensor in node.inputs if tensor.name]
    has_known_axes = result.rank == 3 and all(tensor.rank in (0, 1, 3) for tensor in operands)
    return has_known_axes and set(result.readers) == set(result.outputs)
