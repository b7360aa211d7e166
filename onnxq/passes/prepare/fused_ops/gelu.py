"""Writing out onnxruntime's forms of GELU. BiasGelu and FastGelu add a bias to `x` first.

Gelu, BiasGelu    x * (erf(x / √2) + 1) * 0.5
FastGelu          x * (tanh((x + 0.044715 x³) * √(2 / π)) + 1) * 0.5
QuickGelu         x * sigmoid(alpha * x)
"""

import math

from onnxq.graph.ir import Node, Tensor
from onnxq.graph.replacing import Replacement


def write_gelu(node: Node, add: Replacement, opset: int) -> None:
    """Replace the node with its formula."""
    x = node.inputs[0]
    bias = node.input(1)
    if bias is not None:
        x = add("Add", x, bias)

    if node.op == "QuickGelu":
        alpha = node.attrs.get("alpha", 1.702)
        scaled = x if alpha == 1 else add("Mul", x, alpha)
        add.finish(add("Mul", x, add("Sigmoid", scaled)))
        return
    erf = _approximate_erf(add, x) if node.op == "FastGelu" else add("Erf", add("Div", x, math.sqrt(2)))
    doubled = add("Mul", x, add("Add", erf, 1.0))
    add.finish(add("Mul", doubled, 0.5))


def _approximate_erf(add: Replacement, x: Tensor) -> Tensor:
    cube = add("Pow", x, 3.0)
    polynomial = add("Add", x, add("Mul", cube, 0.044715))
    return add("Tanh", add("Mul", polynomial, math.sqrt(2 / math.pi)))
