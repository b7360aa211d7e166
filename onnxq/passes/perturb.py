"""A float model into which errors can be let one by one, each by an amount that is given at run time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.layers import as_layer
from onnxq.graph.linear import channel_axis, channel_operand
from onnxq.numerics.arrays import Array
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
    return model, amounts.name


def _add_input_error(model: Model, nodes: dict[str, Node], error: InputError, amount: Tensor) -> None:
    """Make the sites read exact + amount * (rounded - exact). The sites in one graph share those nodes."""
    by_graph: dict[object, Tensor] = {}
    for site in error.sites:
        node = nodes[site.node]
        if node.graph not in by_graph:
            add = _adder(model, node)
            exact = node.inputs[site.index]
            difference = add("Sub", _add_rounding(model, node, exact, error), exact)
            by_graph[node.graph] = add("Add", exact, add("Mul", difference, amount))
        node.set_input(site.index, by_graph[node.graph])


def _add_rounding(model: Model, beside: Node, tensor: Tensor, error: InputError) -> Tensor:
    """The tensor as a Q/DQ pair would leave it."""
    add = _adder(model, beside)
    step = np.asarray(error.step, np.float32)
    if error.ends is not None:
        low, high = error.ends
        tensor = add("Clip", tensor, np.float32(low), np.float32(high))
    in_steps = add("Div", tensor, step)
    if error.is_float8:
        narrow = model.add(beside.graph, "Cast", [in_steps], "narrow", to=TensorProto.FLOAT8E4M3FN)
        levels = add("Cast", narrow, to=TensorProto.FLOAT)
    else:
        levels = add("Round", in_steps)
    return add("Mul", levels, step)


def _add_weight_error(model: Model, node: Node, error: WeightError, amount: Tensor) -> None:
    """Add to a layer's output `amount` times that of a twin layer, whose weight is the rounding error."""
    layer = as_layer(node)
    add = _adder(model, node)
    weight_errors = error.weight.scale.dequantize(error.weight.levels) - layer.weight
    left, right = (weight_errors if index == layer.weight_index else node.inputs[index] for index in range(2))
    output_error = add(node.op, left, right, **node.attrs)
    if error.bias_shift is not None:
        output_error = add("Add", output_error, channel_operand(error.bias_shift, channel_axis(layer)))
    result = node.outputs[0]
    exact = model.variable("exact", FLOAT32)
    node.outputs[0] = exact
    model.add(node.graph, "Add", [exact, add("Mul", output_error, amount)], result)


def _adder(model: Model, beside: Node) -> Callable[..., Tensor]:
    """A function that adds a float op to a node's graph."""

    def add(op: str, *operands: Tensor | Array, **attrs: object) -> Tensor:
        return model.add(beside.graph, op, operands, model.variable("error", FLOAT32), **attrs)

    return add
