"""Hard gates: HardSigmoid is a line clipped to 0 to 1, and HardSwish is its input times such a gate."""

import math

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.numerics.arrays import Array


def gate_line(node: Node) -> tuple[float, float]:
    """The slope and the intercept of a hard gate."""
    return (1 / 6, 0.5) if node.op == "HardSwish" else (node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5))


def is_hard_gate(node: Node) -> bool:
    """Whether a node is a HardSwish, or a HardSigmoid with a positive slope and an intercept between 0 and 1."""
    return node.kind in ("HardSigmoid", "HardSwish") and gate_line(node)[0] > 0 < gate_line(node)[1] < 1


def restore_gate_input(model: Model, node: Node, factors: Array) -> None:
    """Keep a gate as it was, once its input has been divided by `factors`. One Mul applies them and the slope."""
    (slope, intercept), data = gate_line(node), node.inputs[0]
    line = model.variable(f"{node.name}_hard_gate_input", FLOAT32, data.shape)
    model.add(node.graph, "Mul", [data, (factors * slope).astype(FLOAT32)], line)
    if node.op == "HardSigmoid":
        node.set_input(0, line)
        node.attrs["alpha"] = 1.0
        return
    gate = model.variable(f"{node.name}_hard_gate", FLOAT32, data.shape)
    node.op = "Mul"
    node.set_input(1, model.add(node.graph, "HardSigmoid", [line], gate, alpha=1.0, beta=intercept))


def gated_range(tensor: Tensor) -> tuple[float, float]:
    """The ends past which a tensor's readers see no difference, as under -3 for a hard-swish. They may be infinite."""
    lows, highs, results = [], [], set()
    for reader in tensor.readers:
        gate, factors = _gate_behind(reader, tensor)
        if gate is not None:
            slope, intercept = gate_line(gate)
            lows.append(-intercept / slope / factors)
            highs.append((1 - intercept) / slope / factors if gate.op == "HardSigmoid" else math.inf)
            results |= set(gate.outputs) if gate.op == "HardSigmoid" else set()
    products = [node for node in tensor.readers if node.kind == "Mul" and node.other_input(tensor) in results]
    if not lows or tensor.is_output or len(lows) + len(products) < len(tensor.readers):
        return -math.inf, math.inf
    return min(lows), math.inf if products else max(highs)


def _gate_behind(reader: Node, tensor: Tensor) -> tuple[Node | None, float]:
    """The hard gate that a reader is or feeds, and the least factor on the way to it."""
    if is_hard_gate(reader):
        return reader, 1.0
    if reader.kind == "Mul" and isinstance(factors := reader.other_input(tensor), Constant):
        gate, least = reader.outputs[0].only_reader, float(factors.values.min(initial=math.inf))
        if gate is not None and is_hard_gate(gate) and least > 0:
            return gate, least
    return None, 1.0
