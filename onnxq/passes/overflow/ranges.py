"""Measuring how large a model's FP16 tensors would get if nothing overflowed, by running a copy in FP32."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxq.data.batch import Batch
from onnxq.errors import Error
from onnxq.graph.ir import FLOAT16, FLOAT32, Graph, Model, Tensor
from onnxq.graph.taps import can_tap, run_early, tap
from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.passes.collect import SAME_VALUES
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.progress import bar
from onnxq.runtime.ort_backends import Runtime
from onnxq.runtime.runner import Runner

ROUNDS_TO_INFINITY = 65520.0  # half a step past FP16's largest number
_BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax")
_MOST_8_BIT_STEPS = 255  # between a level and its zero point


@dataclass
class Side:
    """How far a tensor has gone from zero in one direction."""

    finite: float = 0.0
    is_infinite: bool = False

    def add(self, values: Array) -> None:
        self.finite = max(self.finite, float(values.max(initial=0, where=np.isfinite(values))))
        self.is_infinite = self.is_infinite or bool(np.isposinf(values).any())

    def largest(self, *, with_infinity: bool) -> float:
        return math.inf if with_infinity and self.is_infinite else self.finite


@dataclass
class Range:
    """What the batches showed of one tensor."""

    below: Side = field(default_factory=Side)
    above: Side = field(default_factory=Side)
    ran_in_half: bool = False
    """Whether it was FP16 in the copy too. An overflow then shows only as an infinity."""

    def add(self, minima: Array, maxima: Array) -> None:
        self.below.add(-minima)
        self.above.add(maxima)


@dataclass(frozen=True)
class _RangeProbe:
    """A copy of a model that also returns the minimum and maximum of some tensors."""

    runner: Runner
    outputs: dict[str, tuple[str, str]]
    """For each tensor, the names of the outputs with its minimum and its maximum."""
    in_half: set[str]
    """Those of the tensors that are FP16 in the copy too."""


def run_time_tensors(graph: Graph) -> dict[Tensor, Graph]:
    """The inputs and the nodes' outputs, in the order in which a run makes them, each with its graph."""
    found = dict.fromkeys(graph.inputs, graph)
    for node in graph.nodes:
        for body in node.bodies:
            found |= run_time_tensors(body)
        found |= {tensor: graph for tensor in node.outputs if tensor.name}
    return found


def measure_ranges(model: Model, batches: Iterable[Batch], runtime: Runtime) -> dict[str, Range]:
    """The ranges of the float inputs, and of the tensors that could overflow."""
    input_types = {tensor.name: tensor.dtype for tensor in model.graph.inputs if tensor.dtype in (FLOAT16, FLOAT32)}
    at_risk = filter(_could_overflow, run_time_tensors(model.graph))
    names = [tensor.name for tensor in at_risk if tensor.name not in input_types]
    try:
        probe = _open_probe(model, names, runtime, widened=True)
    except Error:  # FP16 that widening cannot follow, as out of a custom op or through a sequence
        probe = _open_probe(model, names, runtime, widened=False)

    ranges = {name: Range(ran_in_half=name in probe.in_half) for name in (*probe.outputs, *input_types)}
    with bar("checking FP16", "samples") as progress:
        for batch in batches:
            inputs = {name: np.asarray(batch.feed[name]) for name in input_types if name in batch.feed}
            with np.errstate(over="ignore"):
                feed = batch.feed | {name: np.asarray(values, input_types[name]) for name, values in inputs.items()}
            outputs = probe.runner.run(feed, batch.label)
            for name, (minimum, maximum) in probe.outputs.items():
                ranges[name].add(outputs[minimum], outputs[maximum])
            for name, values in inputs.items():
                ranges[name].add(values, values)
            progress.update(batch.count)
    return ranges


def _could_overflow(tensor: Tensor) -> bool:
    if tensor.dtype != FLOAT16:
        return False
    producer = tensor.producer
    if producer is None:
        return True
    if producer.kind == "DequantizeLinear" and producer.inputs[0].dtype in (np.int8, np.uint8):
        scale = producer.constant(1)
        if scale is not None and _MOST_8_BIT_STEPS * float(largest_magnitude(scale)) < ROUNDS_TO_INFINITY:
            return False
    return producer.kind not in (*SAME_VALUES, *_BOUNDED)


def _open_probe(model: Model, names: list[str], runtime: Runtime, *, widened: bool) -> _RangeProbe:
    """A probe on those of the named tensors that can be observed. With `widened`, it computes in FP32."""
    copy = model.copy()
    if widened:
        widen_half_precision(copy)
    places = {tensor.name: (tensor, graph) for tensor, graph in run_time_tensors(copy.graph).items() if can_tap(graph)}
    original_nodes = set(copy.nodes())

    outputs = {}
    in_half = set()
    for name in names:
        if name not in places:
            continue
        tensor, graph = places[name]
        tensor = _before_narrowing(tensor)
        if tensor.dtype == FLOAT16:
            in_half.add(name)
            tensor = copy.add(graph, "Cast", [tensor], copy.variable("wide", FLOAT32), to=onnx.TensorProto.FLOAT)
        minimum = _add_reduction(copy, graph, "ReduceMin", tensor)
        maximum = _add_reduction(copy, graph, "ReduceMax", tensor)
        outputs[name] = (minimum, maximum)

    run_early(copy, original_nodes)
    return _RangeProbe(runtime.open(copy, in_order=True), outputs, in_half)


def _before_narrowing(tensor: Tensor) -> Tensor:
    """The FP32 tensor that an FP16 one is cast from, or else the tensor itself."""
    cast = tensor.producer
    if tensor.dtype == FLOAT16 and cast is not None and cast.kind == "Cast" and cast.inputs[0].dtype == FLOAT32:
        return cast.inputs[0]
    return tensor


def _add_reduction(model: Model, graph: Graph, op: str, tensor: Tensor) -> str:
    """Have the model return a tensor's minimum or maximum. Returns the name of the new output."""
    end = model.add(graph, op, [tensor], model.variable("end", FLOAT32), keepdims=0)
    return tap(model, end, graph)
