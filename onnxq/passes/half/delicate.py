"""The patterns that stay FP32, whatever magnitudes the samples show.

- Variances and norms, from the square to the division, and the rest of a normalization that is spelled out.
- Arithmetic on positions and sizes, and whatever is about to be rounded to whole numbers.
- The way from positions to an angle or a sampling grid.
- An INT8 product and its bias, where the two nearly cancel.
"""

from collections.abc import Sequence

import numpy as np

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import LAYER_OPS, MOVING_OPS, QUANTIZER_OPS
from onnxq.graph.linear import bias_add
from onnxq.graph.quantizers import dequantized_weight, dequantizer_of, unquantized
from onnxq.numerics.arrays import Array
from onnxq.passes.half.magnitudes import LEAST_MAGNITUDE
from onnxq.passes.half.ops import ARITHMETIC_OPS

# A bias this many times a product's INT8 step is rounded, in FP16, by a quarter of that product's INT8 noise.
_MOST_BIAS_STEPS = 256
# For each op, the input near whose zero a small error changes the result most.
_SINGULAR_INPUTS = {"Sqrt": 0, "Log": 0, "Reciprocal": 0, "Div": 1}
# Ops that count or index with a float, where FP16 would be off by whole numbers from 2,048 on.
_ROUNDING_OPS = ("Floor", "Ceil", "Round", "Sin", "Cos", "Mod")
# For each op, the input that is an angle or a position.
_COORDINATE_INPUTS = {"Sin": 0, "Cos": 0, "Tan": 0, "GridSample": 1, "RoiAlign": 1}
_LINEAR_OPS = (*ARITHMETIC_OPS, *MOVING_OPS, "MatMul", "Gemm", "Einsum", "CumSum", "Cast", "Range", *QUANTIZER_OPS)


def delicate_nodes(nodes: Sequence[Node]) -> set[Node]:
    """The nodes in any of the patterns."""
    denominators = _denominators(nodes)
    return denominators | _around_norms(denominators) | _counting(nodes) | _coordinates(nodes) | _cancelling(nodes)


def lookups_before_norms(model: Model) -> list[Node]:
    """The Gathers of a table that would stay FP32 only because a spelled-out normalization reads them."""
    nodes = model.nodes()
    around = _around_norms(_denominators(nodes))
    return [node for node in nodes if node in around and node.kind == "Gather" and node.constant(0) is not None]


def _float_activations(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.dtype == FLOAT32 and not isinstance(tensor, Constant)]


def _denominators(nodes: Sequence[Node]) -> set[Node]:
    """Variances and norms, from the square to the division. Their largest value says nothing of their smallest."""
    found: set[Node] = set()
    pending = []
    for node in nodes:
        operand = _singular_input(node)
        if operand is not None and not isinstance(operand, Constant) and not _has_floor(operand):
            found.add(node)
            pending.append(operand)
    # Walk back as far as the square, a layer, or a node that joins two activations.
    while pending:
        producer = pending.pop().producer
        if producer is None or producer in found or producer.kind in LAYER_OPS:
            continue
        found.add(producer)
        activations = _float_activations(producer)
        if len(activations) == 1 and producer.kind != "Pow":
            pending += activations
    return found


def _singular_input(node: Node) -> Tensor | None:
    """The input that a node divides by, or takes a root or a logarithm of."""
    if node.kind in _SINGULAR_INPUTS:
        return node.inputs[_SINGULAR_INPUTS[node.kind]]
    if node.kind == "Pow":
        exponent = node.constant(1)
        if exponent is None or exponent.min() < 1:
            return node.inputs[0]
    return None


def _has_floor(tensor: Tensor) -> bool:
    """Whether a tensor is `Max(ReduceMax(x), floor)` with a floor in FP16's precise range, like per-token scales."""
    maximum = tensor.producer
    if maximum is None or maximum.kind != "Max":
        return False
    floor = maximum.constant(1)
    reduction = maximum.inputs[0].producer
    if floor is None or reduction is None or reduction.kind != "ReduceMax":
        return False
    return bool(floor.min() >= LEAST_MAGNITUDE)


def _around_norms(denominators: set[Node]) -> set[Node]:
    """The rest of each spelled-out normalization, from what makes its input to its gain and offset.

    onnxruntime fuses one into a single op, with any Casts in it or before it, and then refuses that op's mixed types.
    """
    found: set[Node] = set()
    for square in denominators:
        if square.kind != "Pow":
            continue
        centred = square.inputs[0]
        found.update(_before_square(centred))
        for reader in centred.readers:
            if reader.kind in ("Div", "Mul"):
                found.update(_with_gain_and_offset(reader))
    return found


def _before_square(centred: Tensor) -> list[Node]:
    """The producer of what a normalization squares. If that subtracts the mean, also those of its two operands."""
    producer = centred.producer
    if producer is None:
        return []
    if producer.kind != "Sub":
        return [producer]
    return [producer, *(operand.producer for operand in producer.inputs if operand.producer is not None)]


def _with_gain_and_offset(division: Node) -> list[Node]:
    """A normalization's division, and the Mul by a constant and the Add of a constant that may follow it."""
    chain = [division]
    for op in ("Mul", "Add"):
        result = chain[-1].outputs[0]
        reader = result.only_reader
        if reader is not None and reader.kind == op and isinstance(reader.other_input(result), Constant):
            chain.append(reader)
    return chain


def _counting(nodes: Sequence[Node]) -> set[Node]:
    """Arithmetic on positions, sizes and masks, which starts from integers, and whatever is about to be rounded."""
    found: set[Node] = set()
    for node in nodes:
        producers = [tensor.producer for tensor in _float_activations(node)]
        if producers:
            counts = node.kind in (*ARITHMETIC_OPS, *MOVING_OPS) and all(producer in found for producer in producers)
        else:
            counts = node.kind in ("Cast", "Range") and node.inputs[0].dtype != FLOAT16
        if counts:
            found.add(node)
        if _rounds(node):
            found.update(producer for producer in producers if producer and producer.kind not in QUANTIZER_OPS)
    return found


def _rounds(node: Node) -> bool:
    casts_away_from_float = node.kind == "Cast" and node.outputs[0].dtype not in (FLOAT32, FLOAT16)
    return casts_away_from_float or node.kind in _ROUNDING_OPS


def _coordinates(nodes: Sequence[Node]) -> set[Node]:
    """The way from positions to an angle or a sampling grid. FP16's error there grows with the position."""
    linear: set[Node] = set()  # reached from integers and inputs through no activation function
    for node in nodes:
        producers = [tensor.producer for tensor in _float_activations(node)]
        if node.kind in _LINEAR_OPS and all(producer is None or producer in linear for producer in producers):
            linear.add(node)

    found: set[Node] = set()
    pending = [node.inputs[_COORDINATE_INPUTS[node.kind]] for node in nodes if node.kind in _COORDINATE_INPUTS]
    while pending:
        producer = pending.pop().producer
        if producer is not None and producer in linear and producer not in found:
            found.add(producer)
            pending += [tensor for tensor in producer.inputs if tensor.dtype == FLOAT32]
    return found


def _cancelling(nodes: Sequence[Node]) -> set[Node]:
    """INT8 products whose bias dwarfs their noise, as centring leaves them. The two cancel, but FP16 rounds each.

    Measuring would find them too. But refinement makes them in most large models, where that search is slow.
    """
    found: set[Node] = set()
    for product in nodes:
        if product.kind not in ("MatMul", "Gemm"):
            continue
        add = bias_add(product) if product.input(2) is None else None
        bias = product.constant(2) if add is None else add.other_input(product.outputs[0]).values
        if bias is not None and _dwarfs_noise(bias, product):
            found.add(product)
            if add is not None:
                found.add(add)
    return found


def _dwarfs_noise(bias: Array, product: Node) -> bool:
    """Whether both operands are quantized, and the bias is far larger than one step of the input makes the product."""
    input_dequantizer, weight_dequantizer = map(dequantizer_of, product.inputs[:2])
    if input_dequantizer is None or weight_dequantizer is None:
        return False
    stored = unquantized(weight_dequantizer)
    if not isinstance(stored, Constant):
        return False
    weight = stored.values if stored.dtype == FLOAT32 else dequantized_weight(weight_dequantizer)
    input_step = float(input_dequantizer.inputs[1].values.max())
    product_step = input_step * float(np.linalg.norm(weight))
    return bool(np.linalg.norm(bias) > _MOST_BIAS_STEPS * product_step)
