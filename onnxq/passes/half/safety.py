"""Which nodes may compute in FP16, as far as samples cannot show it.

Fresh inputs may be larger than the samples, have a smaller variance, be padded, or be longer. The rules here leave
room for that. What rounding costs on the samples themselves is measured, in `search.half_precision`.
"""

import math
from collections.abc import Mapping

import numpy as np

from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor
from onnxq.graph.layers import AVERAGE_POOLS, COMMUTING_OPS, LAYER_OPS, QUANTIZER_OPS
from onnxq.graph.linear import bias_add
from onnxq.graph.quantizers import dequantized_weight, dequantizer_of, quantizer_format, unquantized
from onnxq.numerics import half
from onnxq.numerics.arrays import largest_magnitude
from onnxq.numerics.float8_format import E4M3
from onnxq.passes.collect import SAME_VALUES

_COPYING = ("Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad", "Where", "DepthToSpace", "SpaceToDepth")
MOVING_OPS = (*COMMUTING_OPS, *_COPYING)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Min", "Max", "Clip")
_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Erf")
_NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Batch", "Layer", "Instance", "Group", "RMS"))
_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "GlobalMaxPool", *AVERAGE_POOLS)
_HALF_OPS = {*LAYER_OPS, *QUANTIZER_OPS, *MOVING_OPS, *_ARITHMETIC, *_ACTIVATIONS, *_NORMALIZATIONS, *_REDUCTIONS}
_HALF_OPS |= {"Softmax", "Resize"}
_LARGEST_LEVELS = {"fp8": E4M3.high, "int4": 8}
_HEADROOM = 4  # for inputs larger than any that calibration saw
_LEAST_MAGNITUDE = 2.0**-12  # FP16's smallest step is then still 1/4096 of the range
# A bias this many times a product's INT8 step is rounded, in FP16, by a quarter of that product's INT8 noise.
_MOST_BIAS_STEPS = 256
# The input of each that is near zero exactly when the result is large.
_SINGULAR_INPUTS = {"Sqrt": 0, "Log": 0, "Reciprocal": 0, "Div": 1}
# Ops that count or index with a float, where FP16 would be off by whole numbers from 2,048 on.
_ROUNDING_OPS = ("Floor", "Ceil", "Round", "Sin", "Cos", "Mod")
_COORDINATE_INPUTS = {"Sin": 0, "Cos": 0, "Tan": 0, "GridSample": 1, "RoiAlign": 1}
_LINEAR_OPS = (*_ARITHMETIC, *MOVING_OPS, "MatMul", "Gemm", "Einsum", "CumSum", "Cast", "Range", *QUANTIZER_OPS)


def float_inputs(node: Node) -> list[int]:
    """The inputs that have the node's own float type."""
    count = 1 if node.kind == "Resize" else len(node.inputs)
    return [index for index in range(count) if node.inputs[index].dtype == FLOAT32]


def float_outputs(node: Node) -> list[Tensor]:
    """A node's float32 outputs."""
    return [tensor for tensor in node.outputs if tensor.dtype == FLOAT32]


def safe_nodes(model: Model, measured: Mapping[str, float]) -> set[Node]:
    """The nodes that FP16 computes well, given the largest magnitude measured in each tensor."""
    nodes = model.nodes()
    magnitudes = _magnitudes(model, nodes, measured)
    denominators = _denominators(nodes)
    delicate = denominators | _around_norms(denominators) | _counting(nodes) | _coordinates(nodes)
    delicate |= _cancelling(nodes)

    def fits(tensor: Tensor) -> bool:
        if isinstance(tensor, Constant):
            largest, limit = float(largest_magnitude(tensor.values)), half.LARGEST
        else:
            largest, limit = magnitudes.get(tensor, math.inf), half.LARGEST / _HEADROOM
        return largest == 0 or _LEAST_MAGNITUDE <= largest <= limit

    def is_safe(node: Node) -> bool:
        if node.kind not in _HALF_OPS or node in delicate:
            return False
        if any(tensor.name and tensor.dtype is None for tensor in (*node.inputs, *node.outputs)):
            return False
        if node.kind in QUANTIZER_OPS:
            return half.is_exact_half(node.inputs[1].values) and (node.op[0] == "D" or fits(node.inputs[0]))
        if node.kind in _NORMALIZATIONS and len(node.outputs) > 1:  # their statistics are always FP32
            return False
        inputs = [node.inputs[index] for index in float_inputs(node)]
        # A tiny bias vanishes beside the sum that it is added to, in either type.
        inputs = [x for i, x in enumerate(inputs) if not (i == 2 and node.op in LAYER_OPS and _is_tiny(x))]
        return bool(inputs) and all(map(fits, (*inputs, *float_outputs(node))))

    return set(filter(is_safe, nodes))


def lookups_before_norms(model: Model) -> list[Node]:
    """The Gathers of a table that would stay FP32 only because a spelled-out normalization reads them."""
    nodes = model.nodes()
    around = _around_norms(_denominators(nodes))
    return [node for node in nodes if node in around and node.kind == "Gather" and node.constant(0) is not None]


def _is_tiny(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and float(largest_magnitude(tensor.values)) < _LEAST_MAGNITUDE


def _magnitudes(model: Model, nodes: list[Node], measured: Mapping[str, float]) -> dict[Tensor, float]:
    known = {tensor: measured[name] for name, tensor in model.tensors().items() if name in measured}
    masks: set[Tensor] = set()
    for node in nodes:
        result = node.outputs[0]
        if node.kind == "DequantizeLinear":
            known[result] = _LARGEST_LEVELS.get(quantizer_format(node), 128) * float(node.inputs[1].values.max())
        elif node.kind in SAME_VALUES and node.inputs[0] in known:
            known[result] = known[node.inputs[0]]
        elif node.kind == "Add" and result in known and (bias := node.constant(1)) is not None:
            known.setdefault(node.inputs[0], known[result] + float(largest_magnitude(bias)))
        # Samples with no padding never show a mask's value, but the constant that it comes from does.
        spreads = node.kind in (*MOVING_OPS, "Add", "Sub", "Mul", "Cast")
        if spreads and any(tensor in masks or _is_huge(tensor) for tensor in node.inputs):
            masks.update(node.outputs)
    return known | dict.fromkeys(masks, math.inf)


def _is_huge(tensor: Tensor) -> bool:
    is_float_constant = isinstance(tensor, Constant) and tensor.dtype == FLOAT32
    return is_float_constant and float(largest_magnitude(tensor.values)) > half.LARGEST


def _denominators(nodes: list[Node]) -> set[Node]:
    """Variances and norms, from the square to the division. Their largest value says nothing of their smallest."""
    found: set[Node] = set()
    pending = []
    for node in nodes:
        index = _SINGULAR_INPUTS.get(node.kind)
        if node.kind == "Pow" and ((exponent := node.constant(1)) is None or exponent.min() < 1):
            index = 0
        if index is not None and not isinstance(node.inputs[index], Constant) and not _has_floor(node.inputs[index]):
            found.add(node)
            pending.append(node.inputs[index])
    while pending:
        maker = pending.pop().producer
        if maker is None or maker in found or maker.kind in LAYER_OPS:
            continue
        found.add(maker)
        variables = [tensor for tensor in maker.inputs if tensor.dtype == FLOAT32 and not isinstance(tensor, Constant)]
        if len(variables) == 1 and maker.kind != "Pow":
            pending += variables
    return found


def _has_floor(tensor: Tensor) -> bool:
    """Whether a Max keeps the largest magnitudes of rows within FP16's precise range, as for per-token scales."""
    maker = tensor.producer
    if maker is None or maker.kind != "Max" or (floor := maker.constant(1)) is None:
        return False
    peaks = maker.inputs[0].producer
    return peaks is not None and peaks.kind == "ReduceMax" and bool(floor.min() >= _LEAST_MAGNITUDE)


def _around_norms(denominators: set[Node]) -> set[Node]:
    """The rest of each spelled-out normalization, from what makes its input to its gain and offset.

    onnxruntime fuses one into a single op, with any Casts in it or before it, and then refuses that op's mixed types.
    """
    found: set[Node] = set()
    for squared in (node.inputs[0] for node in denominators if node.kind == "Pow"):
        maker = squared.producer
        centring = maker.inputs if maker is not None and maker.kind == "Sub" else []
        found.update(tensor.producer for tensor in (squared, *centring) if tensor.producer is not None)
        for node in (reader for reader in squared.readers if reader.kind in ("Div", "Mul")):
            found.add(node)
            for op in ("Mul", "Add"):
                after = node.outputs[0].only_reader
                if after is not None and after.kind == op and isinstance(after.other_input(node.outputs[0]), Constant):
                    found.add(node := after)
    return found


def _counting(nodes: list[Node]) -> set[Node]:
    """Arithmetic on positions, sizes and masks, which starts from integers, and whatever is about to be rounded."""
    found: set[Node] = set()
    for node in nodes:
        variables = [tensor for tensor in node.inputs if tensor.dtype == FLOAT32 and not isinstance(tensor, Constant)]
        if variables:
            if node.kind in (*_ARITHMETIC, *MOVING_OPS) and all(tensor.producer in found for tensor in variables):
                found.add(node)
        elif node.kind in ("Cast", "Range") and node.inputs[0].dtype != FLOAT16:
            found.add(node)
        if node.kind in _ROUNDING_OPS or (node.kind == "Cast" and node.outputs[0].dtype not in (FLOAT32, FLOAT16)):
            found.update(x.producer for x in variables if x.producer and x.producer.kind not in QUANTIZER_OPS)
    return found


def _coordinates(nodes: list[Node]) -> set[Node]:
    """The way from positions to an angle or a sampling grid. FP16's error there grows with the position."""
    linear: set[Node] = set()  # reached from integers and inputs through no activation function
    for node in nodes:
        variables = [tensor for tensor in node.inputs if tensor.dtype == FLOAT32 and not isinstance(tensor, Constant)]
        if node.kind in _LINEAR_OPS and all(x.producer is None or x.producer in linear for x in variables):
            linear.add(node)
    found: set[Node] = set()
    pending = [node.inputs[_COORDINATE_INPUTS[node.kind]] for node in nodes if node.kind in _COORDINATE_INPUTS]
    while pending:
        maker = pending.pop().producer
        if maker is not None and maker in linear and maker not in found:
            found.add(maker)
            pending += (tensor for tensor in maker.inputs if tensor.dtype == FLOAT32)
    return found


def _cancelling(nodes: list[Node]) -> set[Node]:
    """INT8 products whose bias dwarfs their noise, as centring leaves them. The two cancel, but FP16 rounds each.

    Measuring would find them too. But refinement makes them in most large models, where that search is slow.
    """
    found: set[Node] = set()
    for node in (node for node in nodes if node.kind in ("MatMul", "Gemm")):
        add = bias_add(node) if node.input(2) is None else None
        bias = add.other_input(node.outputs[0]).values if add else node.constant(2)
        data, weight = map(dequantizer_of, node.inputs[:2])
        if bias is None or data is None or weight is None or not isinstance(stored := unquantized(weight), Constant):
            continue
        values = stored.values if stored.dtype == FLOAT32 else dequantized_weight(weight)
        step = float(data.inputs[1].values.max()) * float(np.linalg.norm(values))
        if np.linalg.norm(bias) > _MOST_BIAS_STEPS * step:
            found.update((node, add or node))
    return found
