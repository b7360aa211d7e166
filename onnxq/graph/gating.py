"""Hard gates: HardSigmoid is a line clipped to 0 to 1, and HardSwish is its input times such a gate."""

import math

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor
from onnxq.numerics.arrays import Array

_UNIT_TOLERANCE = 1e-6


def gate_line(node: Node) -> tuple[float, float]:
    """The slope and the intercept of a hard gate."""
    if node.op == "HardSwish":
        return 1 / 6, 0.5
    return node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)


def is_hard_gate(node: Node) -> bool:
    """Whether a node is a HardSwish, or a HardSigmoid with a positive slope and an intercept between 0 and 1."""
    if node.kind not in ("HardSigmoid", "HardSwish"):
        return False
    slope, intercept = gate_line(node)
    return slope > 0 and 0 < intercept < 1


def restore_gate_input(model: Model, node: Node, factors: Array) -> None:
    """Keep a gate as it was, once its input has been divided by `factors`.

    One Mul applies them and the slope, unless the two cancel.
    """
    slope, intercept = gate_line(node)
    data = node.inputs[0]
    line = data
    if abs(factors * slope - 1).max() > _UNIT_TOLERANCE:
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
    """The range outside which a tensor's values make no difference to its readers. Either end may be infinite.

    For example, a hard-swish gives 0 for everything under -3.
    """
    lows = []
    highs = []
    sigmoid_results: set[Tensor] = set()
    for reader in tensor.readers:
        gate, factor = _gate_fed_by(reader, tensor)
        if gate is None:
            continue
        slope, intercept = gate_line(gate)
        lows.append(-intercept / slope / factor)
        if gate.op == "HardSigmoid":
            highs.append((1 - intercept) / slope / factor)
            sigmoid_results.update(gate.outputs)
        else:
            highs.append(math.inf)
    # A tensor times its own HardSigmoid is a hard-swish.
    swishes = [node for node in tensor.readers if node.kind == "Mul" and node.other_input(tensor) in sigmoid_results]
    has_other_readers = tensor.is_output or len(lows) + len(swishes) < len(tensor.readers)
    if not lows or has_other_readers:
        return -math.inf, math.inf
    high = math.inf if swishes else max(highs)
    return min(lows), high


def _gate_fed_by(reader: Node, tensor: Tensor) -> tuple[Node | None, float]:
    """The hard gate that a reader is or feeds, and the least factor that the tensor is multiplied by on the way."""
    if is_hard_gate(reader):
        return reader, 1.0
    if reader.kind != "Mul":
        return None, 1.0
    factors = reader.other_input(tensor)
    if isinstance(factors, Constant):
        gate = reader.outputs[0].only_reader
        least = float(factors.values.min(initial=math.inf))
        if gate is not None and is_hard_gate(gate) and least > 0:
            return gate, least
    return None, 1.0
