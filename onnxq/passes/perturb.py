"""A float model into which errors can be let one by one, each by an amount that is given at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.layers import as_layer
from onnxq.graph.linear import channel_axis, channel_operand
from onnxq.graph.spill import spill_weights
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT8
from onnxq.numerics.scale import Granularity, OperandSpec
from onnxq.numerics.weight_ranges import choose_weight_scale
from onnxq.passes.plan import Site
from onnxq.passes.solve import QuantizedWeight


@dataclass(frozen=True)
class InputError:
    """The error of rounding a tensor, as these sites read it."""

    sites: Sequence[Site]
    step: Array
    """One for the whole tensor, or one for each index of the last axis."""
    ends: tuple[Array, Array] | None = None
    """Where values are clipped, if they are."""
    is_float8: bool = False
    """Whether it is rounded to FP8's levels, and not to whole steps."""


@dataclass(frozen=True)
class WeightError:
    """The error of a layer's rounded weight, after its bias correction."""

    layer: str
    weight: QuantizedWeight
    bias_shift: Array | None


ErrorSource = Sequence[InputError | WeightError]
"""Errors that are let in together."""


def perturbed(model: Model, sources: Sequence[ErrorSource]) -> tuple[Model, str]:
    """A copy with one more input, and that input's name. It takes a factor for each source: zeros change nothing."""
    model = model.copy()
    nodes = model.nodes_by_name()
    amounts = model.variable("error_amounts", FLOAT32, [len(sources)])
    model.graph.inputs.append(amounts)
    for index, source in enumerate(sources):
        amount = model.add(model.graph, "Gather", [amounts, np.array(index, np.int64)], "amount")
        for error in source:
            if isinstance(error, InputError):
                _add_input_error(model, nodes, error, amount)
            else:
                _add_weight_error(model, nodes[error.layer], error, amount)
    model.tidy()
    spill_weights(model)
    return model, amounts.name


def _add_input_error(model: Model, nodes: dict[str, Node], error: InputError, amount: Tensor) -> None:
    """Make the sites read exact + amount * (rounded - exact). The sites in one graph share those nodes."""
    by_graph: dict[object, Tensor] = {}
    for site in error.sites:
        node = nodes[site.node]
        if node.graph not in by_graph:
            add = _adder(model, node)
            exact = node.inputs[site.index]
            rest = add("Mul", exact, add("Sub", np.float32(1), amount))
            by_graph[node.graph] = add("Add", rest, _add_rounding(model, node, exact, error, amount))
        node.set_input(site.index, by_graph[node.graph])


def _add_rounding(model: Model, beside: Node, tensor: Tensor, error: InputError, amount: Tensor) -> Tensor:
    """`amount` times the tensor as a Q/DQ pair would leave it."""
    add = _adder(model, beside)
    step = np.asarray(error.step, np.float32)
    faint_step = add("Mul", step, amount)
    zero_point = _byte_zero_point(error)
    if zero_point is not None:  # several times as fast as the float ops below
        levels = model.add(beside.graph, "QuantizeLinear", [tensor, step, zero_point], "levels")
        return add("DequantizeLinear", levels, faint_step, zero_point)
    if error.ends is not None:
        low, high = error.ends
        tensor = add("Clip", tensor, np.float32(low), np.float32(high))
    in_steps = add("Div", tensor, step)
    if error.is_float8:
        narrow = model.add(beside.graph, "Cast", [in_steps], "narrow", to=TensorProto.FLOAT8E4M3FN)
        levels = add("Cast", narrow, to=TensorProto.FLOAT)
    else:
        levels = add("Round", in_steps)
    return add("Mul", levels, faint_step)


def _byte_zero_point(error: InputError) -> Array | None:
    """The zero point with which uint8 has exactly the error's levels, if it can."""
    if error.ends is None or error.is_float8 or np.ndim(error.step):
        return None
    low, high = (round(float(end / error.step)) for end in error.ends)
    return np.array(-low, np.uint8) if high - low == np.iinfo(np.uint8).max else None


def _add_weight_error(model: Model, node: Node, error: WeightError, amount: Tensor) -> None:
    """Add `amount` times the rounding error to a layer's weight. The error is held as INT8, which saves memory."""
    layer = as_layer(node)
    assert layer.weight_index is not None
    add = _adder(model, node)
    errors = error.weight.scale.dequantize(error.weight.levels) - layer.weight
    axis = layer.output_axis(errors.ndim)
    scale = choose_weight_scale(errors, OperandSpec(INT8, Granularity(axis)), "max")
    attrs = {} if axis is None else {"axis": axis}
    # With no tie to the layer's input, onnxruntime would make every layer's weight at the start of a run.
    size = model.add(node.graph, "Size", [layer.data], "size")
    amount = add("Mul", amount, add("Sign", add("Cast", size, to=TensorProto.FLOAT)))
    faint_errors = add("DequantizeLinear", scale.quantize(errors), add("Mul", scale.step, amount), **attrs)
    shift = None if error.bias_shift is None else channel_operand(error.bias_shift, channel_axis(layer))
    node.set_input(layer.weight_index, add("Add", layer.weight_tensor, faint_errors))
    if shift is not None:
        result = node.outputs[0]
        node.outputs[0] = model.variable("unshifted", FLOAT32)
        model.add(node.graph, "Add", [node.outputs[0], add("Mul", shift, amount)], result)


def _adder(model: Model, beside: Node) -> Callable[..., Tensor]:
    """A function that adds a float op to a node's graph."""

    def add(op: str, *operands: Tensor | Array, **attrs: object) -> Tensor:
        return model.add(beside.graph, op, operands, model.variable("error", FLOAT32), **attrs)

    return add
