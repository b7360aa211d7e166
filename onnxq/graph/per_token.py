"""Per-token scales as graph nodes: each row is divided by its largest magnitude, and the product multiplied by it.

    x ─┬──────────────────────── Div ─ (Q ─ DQ) ─ MatMul ─ Mul ─ Add (bias)
       └─ Abs ─ ReduceMax ─ Max ──┴────────────────────────┘

The quantizer then has one constant scale, as TensorRT requires.

Rows that are mostly positive, as after a GELU, would leave half the levels unused. They get an *offset*, which does a
zero point's work: an Add after the Div moves zero down by that many levels, and an Add after the product undoes it.
A LeakyRelu then stands for the Abs, and weighs negative values by the fewer levels that they have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Shape, Tensor, upstream_of
from onnxq.graph.layers import QUANTIZER_OPS, Layer
from onnxq.graph.linear import add_bias, bias_add, channel_counts, constant_response
from onnxq.numerics.arrays import Array

LEAST_ROW_SCALE = 2.0**-12
"""No row is divided by less, so that a row of zeros stays zeros. FP16 holds both this and its reciprocal."""
LEVELS = 127
OFFSETS = (48, 80, 112)
_STEP_DIGITS = 8  # significant bits. FP16 has 11, and multiplying by an offset adds 3
_AXES_AS_INPUT_OPSET = 18


@dataclass(frozen=True)
class RowScaling:
    """The two ends of a layer's per-token scales."""

    rows: Tensor
    """The tensor whose rows are divided."""
    mul: Node
    """The Mul that scales the product's rows back."""
    div: Node
    """The Div that divides them."""


def divided_row_step(offset: int) -> float:
    """The step of the divided rows. With an offset it has few digits, so that FP16 holds `offset_shift` exactly."""
    if not offset:
        return 1 / LEVELS
    fraction, exponent = math.frexp(1 / (LEVELS + offset))
    digits = math.ceil(fraction * 2**_STEP_DIGITS)
    return math.ldexp(digits, exponent - _STEP_DIGITS)


def offset_shift(offset: int) -> float:
    """What an offset subtracts from the divided rows. It is a whole number of steps, so that zeros stay exact."""
    return offset * divided_row_step(offset)


def add_row_scales(model: Model, layers: Sequence[Layer], offset: int = 0) -> None:
    """Give per-token scales to layers that read one tensor."""
    rows = layers[0].data
    graph = layers[0].node.graph
    one_per_row = None if rows.shape is None else [*rows.shape[:-1], 1]

    def add(op: str, operands: list[Tensor | Array], role: str, shape: Shape | None, **attrs: object) -> Tensor:
        return model.add(graph, op, operands, model.variable(f"{rows.name}_{role}", FLOAT32, shape), **attrs)

    if offset:
        magnitudes = add("LeakyRelu", [rows], "magnitudes", rows.shape, alpha=(offset + LEVELS) / (offset - LEVELS))
    else:
        magnitudes = add("Abs", [rows], "magnitudes", rows.shape)
    if model.opset >= _AXES_AS_INPUT_OPSET:
        peaks = add("ReduceMax", [magnitudes, np.array([-1], np.int64)], "row_peaks", one_per_row)
    else:
        peaks = add("ReduceMax", [magnitudes], "row_peaks", one_per_row, axes=[-1])
    scales = add("Max", [peaks, np.array(LEAST_ROW_SCALE, np.float32)], "row_scales", one_per_row)
    divided = add("Div", [rows, scales], "per_token", rows.shape)
    shift = offset_shift(offset)
    if offset:
        divided = add("Add", [divided, np.array(-shift, np.float32)], "offset", rows.shape)
    divided.origin = rows.origin or rows.name
    for layer in layers:
        layer.node.set_input(0, divided)
        _scale_result(model, layer.node, scales)
        if offset:
            input_channels, _ = channel_counts(layer)
            add_bias(model, layer, constant_response(layer, layer.weight, np.full(input_channels, shift)))


def row_scaling(node: Node) -> RowScaling | None:
    """A layer's per-token scales, if it has any."""
    div = upstream_of(node.inputs[0], (*QUANTIZER_OPS, "Cast")).producer
    if div is not None and div.kind == "Add" and isinstance(div.inputs[1], Constant):
        div = upstream_of(div.inputs[0], ("Cast",)).producer
    if div is None or div.kind != "Div":
        return None
    scales = upstream_of(div.inputs[1], ("Cast",))
    before_mul = bias_add(node) or node
    mul = before_mul.outputs[0].only_reader
    if mul is not None and mul.kind == "Cast":
        mul = mul.outputs[0].only_reader
    if mul is None or mul.kind != "Mul" or upstream_of(mul.inputs[1], ("Cast",)) is not scales:
        return None
    # Only a name tells these nodes from a user's own, whose Adds need not undo each other.
    return RowScaling(div.inputs[0], mul, div) if "_row_scales" in scales.name else None


def biased_result(node: Node) -> Tensor:
    """A layer's result with its bias. Centring and per-token scales change what comes before that."""
    scaling = row_scaling(node)
    last = scaling.mul if scaling else node
    if last.op in ("MatMul", "Mul"):  # these have no bias of their own
        last = bias_add(last) or last
    return last.outputs[0]


def remove_row_scales(model: Model, layers: Sequence[Layer]) -> None:
    """Take the per-token scales out of these float layers, where they have any. No value changes."""
    for layer in layers:
        node = layer.node
        scaling = row_scaling(node)
        if scaling is not None:
            result = scaling.mul.outputs[0]
            scaling.mul.detach()
            _drop_bias(node)  # a Gemm's own bias is after the Mul, so this one only undoes an offset
            node.set_input(0, scaling.rows)
            node.outputs[0] = result
    model.tidy()


def _scale_result(model: Model, node: Node, scales: Tensor) -> None:
    """Put a Mul after a product. A Gemm's bias must not be scaled, so it moves into an Add."""
    result = node.outputs[0]
    bias = node.constant(2)
    beta = node.attrs.pop("beta", 1)
    product = model.variable(f"{result.name}_per_token", FLOAT32, result.shape)
    node.outputs[0] = product
    _drop_bias(node)
    if bias is None:
        model.add(node.graph, "Mul", [product, scales], result)
        return
    unbiased = model.variable(f"{result.name}_unbiased", FLOAT32, result.shape)
    model.add(node.graph, "Mul", [product, scales], unbiased)
    model.add(node.graph, "Add", [unbiased, bias * np.float32(beta)], result)


def _drop_bias(node: Node) -> None:
    if len(node.inputs) > 2:
        node.inputs.pop()
