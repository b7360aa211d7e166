"""The error in a layer's own output, and how much of it comes from its weight and from its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from onnxq.evaluation.criteria import at_real_tokens
from onnxq.evaluation.evaluator import Evaluator
from onnxq.graph.ir import FLOAT32, Constant, Graph, Model, Node, Variable
from onnxq.graph.layers import Layer, as_layer
from onnxq.graph.linear import channel_axis, channel_operand
from onnxq.numerics.arrays import Array
from onnxq.numerics.metrics import ErrorSums
from onnxq.passes.candidate import Candidate
from onnxq.passes.layer_groups import LayerGroup
from onnxq.passes.probe import Probe
from onnxq.runtime.runner import Runner

_RUNS = 2  # how many runs of the data the errors are measured on


@dataclass(frozen=True)
class OwnErrors:
    """The SQNR of a layer group's own output. A figure is None where it does not apply, and inside a subgraph."""

    both_db: float | None
    weight_db: float | None
    """With only the weight quantized."""
    input_db: float | None


@dataclass(frozen=True)
class _Outputs:
    """A layer's output in float, and with both operands, only the weight or only the input quantized."""

    exact: Array
    both: Array
    weight: Array
    input: Array


@dataclass
class _Sums:
    """A group's errors so far."""

    both: ErrorSums = field(default_factory=ErrorSums)
    weight: ErrorSums = field(default_factory=ErrorSums)
    input: ErrorSums = field(default_factory=ErrorSums)

    def add(self, outputs: _Outputs, mask: Array | None) -> None:
        exact = at_real_tokens(outputs.exact, mask)
        self.both.add(exact, at_real_tokens(outputs.both, mask))
        self.weight.add(exact, at_real_tokens(outputs.weight, mask))
        self.input.add(exact, at_real_tokens(outputs.input, mask))


def own_errors(candidate: Candidate, groups: Sequence[LayerGroup], evaluator: Evaluator) -> list[OwnErrors]:
    """The errors of each group, on FP32's inputs."""
    with_float_input = {site.node for sites in candidate.plan.float_inputs.values() for site in sites}
    errors = []
    for group, sums in zip(groups, _measure(candidate, groups, evaluator), strict=True):
        has_weight = any(layer.weighted for layer in group.layers)
        quantizes_input = group.names[0] not in with_float_input
        errors.append(
            OwnErrors(
                both_db=_sqnr_db(sums.both),
                weight_db=_sqnr_db(sums.weight) if has_weight else None,
                input_db=_sqnr_db(sums.input) if quantizes_input else None,
            )
        )
    return errors


def _sqnr_db(sums: ErrorSums) -> float | None:
    return sums.sqnr_db if sums.count else None


def _measure(candidate: Candidate, groups: Sequence[LayerGroup], evaluator: Evaluator) -> list[_Sums]:
    model = candidate.model
    nodes = model.nodes_by_name()
    layers_by_group = [
        [as_layer(nodes[name]) for name in group.names if nodes[name].graph is model.graph] for group in groups
    ]
    probe = _probe_of_inputs(model, [layer for layers in layers_by_group for layer in layers])
    sums_by_group = [_Sums() for _ in groups]
    runners: dict[Node, Runner] = {}
    for batch, values in probe.stream(islice(evaluator.batches(), _RUNS), evaluator.runtime, "", optimized=False):
        mask = evaluator.criteria.mask_of(batch)
        for layers, sums in zip(layers_by_group, sums_by_group, strict=True):
            for layer in layers:
                if layer.node not in runners:
                    runners[layer.node] = evaluator.runtime.open(_alone(model, layer.node), optimized=False)
                sums.add(_outputs(candidate, layer, values, runners[layer.node]), mask)
    return sums_by_group


def _probe_of_inputs(model: Model, layers: Sequence[Layer]) -> Probe:
    probe = Probe(model)
    operands = [tensor for layer in layers for tensor in layer.node.inputs]
    for name in {tensor.name for tensor in operands if isinstance(tensor, Variable) and tensor.name}:
        probe.watch(name, probe.tensors[name])
    return probe


def _alone(model: Model, node: Node) -> Model:
    """The node as a model whose inputs are named by their position."""
    inputs = [Variable(str(index), FLOAT32) for index, tensor in enumerate(node.inputs) if tensor.name]
    twin = Node(node.op, node.name, node.attrs, inputs, [Variable("result", FLOAT32)])
    twin.graph = Graph(nodes=[twin], inputs=inputs, outputs=list(twin.outputs), name="layer")
    return Model(twin.graph, model.header, model.names, model.label)


def _outputs(candidate: Candidate, layer: Layer, values: Mapping[str, Array], runner: Runner) -> _Outputs:
    """Run a layer alone, on the `values` that the float model gave it."""
    solution = candidate.solution
    name = layer.node.name
    operands = [tensor for tensor in layer.node.inputs if tensor.name]
    exact = {
        str(index): tensor.values if isinstance(tensor, Constant) else values[tensor.name]
        for index, tensor in enumerate(operands)
    }
    rounded_inputs = _rounded_inputs(candidate, layer, exact)
    rounded_weight = {}
    if name in solution.weights:
        stored = solution.weights[name]
        rounded_weight[str(layer.weight_index)] = stored.scale.dequantize(stored.levels)

    def run(rounded: Mapping[str, Array], bias_shift: Array | None) -> Array:
        result = runner.run({**exact, **rounded})["result"]
        return result if bias_shift is None else result + channel_operand(bias_shift, channel_axis(layer))

    whole_shift = solution.bias_shifts.get(name)
    input_shift = None
    weight_shift = None
    if whole_shift is not None:
        input_shift = solution.input_shifts.get(name, np.zeros_like(whole_shift))
        weight_shift = whole_shift - input_shift
    return _Outputs(
        exact=run({}, None),
        both=run(rounded_inputs | rounded_weight, whole_shift),
        weight=run(rounded_weight, weight_shift),
        input=run(rounded_inputs, input_shift),
    )


def _rounded_inputs(candidate: Candidate, layer: Layer, exact: Mapping[str, Array]) -> dict[str, Array]:
    """A layer's activations after their Q/DQ pairs, by position. A weight-only layer has none."""
    float_sites = candidate.plan.float_inputs.get(layer.data.name, ())
    if any(site.node == layer.node.name for site in float_sites):
        return {}
    scales = candidate.solution.activations
    rounded = {}
    for index in layer.data_indices:
        tensor = layer.node.inputs[index]
        if tensor.name not in scales and tensor.producer is not None:  # its pair is before a Pad
            tensor = tensor.producer.inputs[0]
        rounded[str(index)] = scales[tensor.name].round_trip(exact[str(index)])
    return rounded
