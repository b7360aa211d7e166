"""Finding the FP16 tensors that overflow on given data.

onnxruntime's CPU provider computes most FP16 ops in FP32 and drops the Casts between them, so a model's outputs do not
show an overflow. Here a copy runs wholly in FP32, and returns the two ends of each tensor that was FP16.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from onnxq.data.batch import Batch
from onnxq.errors import Error
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Graph, Model, Node, Tensor
from onnxq.graph.layers import RESHAPES
from onnxq.graph.shapes import infer_shapes
from onnxq.graph.taps import can_tap, tap
from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.progress import bar
from onnxq.runtime.runner import Runner
from onnxq.runtime.session import Runtime

_ROUNDS_TO_INFINITY = 65520.0  # half a step past FP16's largest number
_LEAST_MASK = 6e4
_SAME_VALUES = (*RESHAPES, "Transpose")
_BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax")
_EXPLOSIVE = ("Exp", "Pow", "Sinh", "Cosh", "ReduceProd")
"""These can pass FP32's range too, from inputs that FP16 holds."""
_COPYING = ("Cast", "CastLike", "Concat", "Split", "Slice", "Gather", "Expand", "Tile", "Pad", "Trilu", "Where")
_CARRYING_MASKS = (*_SAME_VALUES, *_COPYING, "ScatterND", "Add", "Sum", "Sub", "Mul", "Div", "Min", "Max", "Clip")
_TAKING_MASKS = ("Softmax", "LogSoftmax", "Sigmoid", "Exp", "ReduceMax", "ArgMax", "TopK", "Equal", "Less", "Greater")
"""To these, -inf means the same as a large negative number."""


@dataclass
class _Side:
    """How far a tensor has gone from zero in one direction."""

    finite: float = 0.0
    is_infinite: bool = False

    def add(self, values: Array) -> None:
        self.finite = max(self.finite, float(values.max(initial=0, where=np.isfinite(values))))
        self.is_infinite = self.is_infinite or bool(np.isposinf(values).any())

    def reach(self, with_infinity: bool) -> float:
        return math.inf if with_infinity and self.is_infinite else self.finite


@dataclass
class _Range:
    """What the batches showed of one tensor."""

    below: _Side
    above: _Side
    is_rounded: bool = False
    """Whether it was FP16 in the run too, so that an overflow shows only as an infinity."""


def overflowing_tensors(model: Model, batches: Iterable[Batch], runtime: Runtime) -> dict[str, float]:
    """The FP16 tensors that pass FP16's largest number on these batches, in graph order.

    Each comes with the largest magnitude that it would hold if none overflowed, or inf where that is not known.
    Infinities that the model means to have, as in a mask, do not count.
    """
    if not model.header.functions and not has_half(model):
        return {}
    model = inline_local_functions(model.copy())
    if not has_half(model):
        return {}
    infer_shapes(model)
    ranges = _measure(model, batches, runtime)
    masks, found = _masks(model, ranges), dict[str, float]()
    for tensor in _variables(model.graph):
        maker = tensor.producer
        if maker is not None and maker.kind in _SAME_VALUES:
            largest = found.get(maker.inputs[0].name, 0.0)
        elif tensor.dtype == FLOAT16 and (seen := ranges.get(tensor.name)):
            # Any other infinity is one that FP32 has too: a constant's, an input's, or from Log(0).
            counts = maker is not None and (
                seen.is_rounded or maker.kind in _EXPLOSIVE or any(x.name in found for x in maker.inputs)
            )
            largest = max(seen.above.reach(counts), 0 if tensor in masks else seen.below.reach(counts))
        else:
            continue
        if largest >= _ROUNDS_TO_INFINITY:
            found[tensor.name] = largest
    return found


def has_half(model: Model) -> bool:
    """Whether anything brings FP16 into the graph. This needs no type inference."""
    half = onnx.TensorProto.FLOAT16
    return any(tensor.dtype == FLOAT16 for tensor in model.tensors().values()) or any(
        value.t.data_type == half
        if isinstance(value, onnx.AttributeProto)
        else name in ("to", "dtype", "output_dtype") and value == half
        for node in model.nodes()
        for name, value in node.attrs.items()
    )


def _variables(graph: Graph) -> dict[Tensor, Graph]:
    """The tensors that come at run time, in the order in which they do, each with its graph."""
    found = dict.fromkeys(graph.inputs, graph)
    for node in graph.nodes:
        for body in node.bodies:
            found |= _variables(body)
        found |= {tensor: graph for tensor in node.outputs if tensor.name}
    return found


def _measure(model: Model, batches: Iterable[Batch], runtime: Runtime) -> dict[str, _Range]:
    """The ranges of the float inputs, and of the tensors that could overflow."""
    inputs = {x.name: x.dtype for x in model.graph.inputs if x.dtype in (FLOAT16, FLOAT32)}
    names = [x.name for x in _variables(model.graph) if x.name not in inputs and _could_overflow(x)]
    try:
        session, ends, ranges = _probe(model, names, runtime, widened=True)
    except Error:  # FP16 that cannot be followed, as out of a custom op or through a sequence
        session, ends, ranges = _probe(model, names, runtime, widened=False)
    ranges |= {name: _Range(_Side(), _Side()) for name in inputs}
    with bar("checking FP16", "samples") as progress:
        for batch in batches:
            given = {name: np.asarray(batch.feed[name]) for name in inputs if name in batch.feed}
            with np.errstate(over="ignore"):
                feed = batch.feed | {name: np.asarray(values, inputs[name]) for name, values in given.items()}
            outputs = session.run(feed, batch.label)
            pairs = {name: (outputs[low], outputs[high]) for name, (low, high) in ends.items()}
            for name, (lows, highs) in (pairs | {name: (x, x) for name, x in given.items()}).items():
                ranges[name].below.add(-lows)
                ranges[name].above.add(highs)
            progress.update(batch.count)
    return ranges


def _could_overflow(tensor: Tensor) -> bool:
    maker = tensor.producer
    if maker is None:
        return tensor.dtype == FLOAT16
    if maker.kind == "DequantizeLinear" and maker.inputs[0].dtype in (np.int8, np.uint8):
        scale = maker.constant(1)
        if scale is not None and 255 * float(largest_magnitude(scale)) < _ROUNDS_TO_INFINITY:
            return False
    return tensor.dtype == FLOAT16 and maker.kind not in (*_SAME_VALUES, *_BOUNDED)


def _probe(
    model: Model, names: list[str], runtime: Runtime, widened: bool
) -> tuple[Runner, dict[str, list[str]], dict[str, _Range]]:
    """A session, its two outputs that hold each tensor's minimum and maximum, and an empty range for each tensor."""
    probe = model.copy()
    if widened:
        widen_half_precision(probe)
    places = {tensor.name: (tensor, graph) for tensor, graph in _variables(probe.graph).items() if can_tap(graph)}
    ends, ranges, own = {}, {}, set(probe.nodes())
    for name in (name for name in names if name in places):
        tensor, graph = places[name]
        maker = tensor.producer
        if tensor.dtype == FLOAT16 and maker and maker.kind == "Cast" and maker.inputs[0].dtype == FLOAT32:
            tensor = maker.inputs[0]
        ranges[name] = _Range(_Side(), _Side(), is_rounded=tensor.dtype == FLOAT16)
        if tensor.dtype == FLOAT16:
            tensor = probe.add(graph, "Cast", [tensor], probe.variable("wide", FLOAT32), to=onnx.TensorProto.FLOAT)
        ends[name] = [
            tap(probe, probe.add(graph, op, [tensor], probe.variable("end", FLOAT32), keepdims=0), graph)
            for op in ("ReduceMin", "ReduceMax")
        ]
    # Sorting from the new nodes puts each right after what it reads. Run last, they would keep every tensor alive.
    for graph in probe.graphs():
        graph.nodes.sort(key=own.__contains__)
    probe.tidy()
    return runtime.open(probe, in_order=True), ends, ranges


def _masks(model: Model, ranges: Mapping[str, _Range]) -> set[Tensor]:
    """The tensors that carry a mask's huge negative value, and only to where -inf does no harm."""
    variables, masks = _variables(model.graph), set[Tensor]()

    def has_mask(tensors: Iterable[Tensor]) -> bool:
        return any(_is_huge(x.values) if isinstance(x, Constant) else x in masks for x in tensors)

    for tensor, graph in variables.items():
        maker = tensor.producer
        if maker is None and graph.owner is not None:
            is_mask = has_mask(graph.owner.inputs)
        elif maker is None:
            is_mask = tensor.name in ranges and ranges[tensor.name].below.reach(True) >= _LEAST_MASK
        elif maker.bodies:
            is_mask = has_mask(x for body in maker.bodies for x in body.outputs)
        elif maker.kind == "ConstantOfShape" and isinstance(value := maker.attrs.get("value"), onnx.AttributeProto):
            is_mask = _is_huge(numpy_helper.to_array(value.t))
        else:
            is_mask = maker.kind in _CARRYING_MASKS and has_mask(maker.inputs)
        if is_mask:
            masks.add(tensor)
    for tensor in reversed(variables):
        if tensor in masks and not all(_takes_infinity(node, tensor, masks) for node in tensor.readers):
            masks.remove(tensor)
    return masks


def _is_huge(values: Array) -> bool:
    return values.dtype.kind == "f" and float(largest_magnitude(values)) >= _LEAST_MASK


def _takes_infinity(node: Node, mask: Tensor, masks: set[Tensor]) -> bool:
    if node.kind in _TAKING_MASKS or node.op.endswith("Attention") or node.bodies:
        return True
    if node.kind == "Mul" and not isinstance(node.other_input(mask), Constant):  # 0 * inf is NaN
        return False
    return all(tensor in masks for tensor in node.outputs)
