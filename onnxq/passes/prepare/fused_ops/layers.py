"""Writing out FusedConv, FusedGemm and FusedMatMul. The plain layer takes the fused node's name."""

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.replacing import Replacement

# The activations that can be written out, each with the attributes that its parameters become.
_ACTIVATION_ATTRIBUTES = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": (),
}


def write_conv_or_gemm(node: Node, add: Replacement, opset: int) -> None:
    """The layer, then the Add of a residual and the activation, where it has those."""
    activation = node.attrs.get("activation")
    if activation and activation not in _ACTIVATION_ATTRIBUTES:
        return
    layer_attributes = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    layer = add(node.op.removeprefix("Fused"), node.input(0), node.input(1), node.input(2), **layer_attributes)

    residual = node.input(3)
    result = layer if residual is None else add("Add", layer, residual)
    if activation:
        result = _activate(add, result, activation, _activation_parameters(node))
    add.finish(result, heir=layer)


def _activation_parameters(node: Node) -> list[float]:
    """FusedConv has them in one list, and FusedGemm in an attribute each."""
    if "activation_params" in node.attrs:
        return node.attrs["activation_params"]
    return [node.attrs[name] for name in ("activation_alpha", "activation_beta") if name in node.attrs]


def _activate(add: Replacement, tensor: Tensor, activation: str, parameters: list[float]) -> Tensor:
    if activation == "Clip":  # its two ends are inputs
        return add("Clip", tensor, *parameters)
    attributes = dict(zip(_ACTIVATION_ATTRIBUTES[activation], parameters, strict=False))
    return add(activation, tensor, **attributes)


def write_matmul(node: Node, add: Replacement, opset: int) -> None:
    """A MatMul, with a Transpose before either operand and a Mul by alpha after it, where it has those."""
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        return
    transposed = [index for index, name in enumerate(("transA", "transB")) if node.attrs.get(name)]
    ranks = [tensor.rank or 0 for tensor in node.inputs]
    if any(ranks[index] < 2 for index in transposed):
        return

    operands = list(node.inputs)
    for index in transposed:
        rank = ranks[index]
        last_two_swapped = [*range(rank - 2), rank - 1, rank - 2]
        operands[index] = add("Transpose", operands[index], perm=last_two_swapped)
    product = add("MatMul", *operands)
    alpha = node.attrs.get("alpha", 1.0)
    result = product if alpha == 1 else add("Mul", product, alpha)
    add.finish(result, heir=product)
