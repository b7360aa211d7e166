"""The error in a layer's own output, and how much of it comes from its weight and from its input."""

from collections.abc import Sequence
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

_RUNS = 2
Errors = tuple[float | None, float | None, float | None]


def own_errors(candidate: Candidate, groups: Sequence[LayerGroup], evaluator: Evaluator) -> list[Errors]:
    """Each group's own SQNR: with both operands quantized, the weight alone, and the input alone. None in a body."""
    model, nodes = candidate.model, candidate.model.nodes_by_name()
    layers = [[as_layer(nodes[name]) for name in group.names if nodes[name].graph is model.graph] for group in groups]
    probe = Probe(model)
    operands = [x for some in layers for layer in some for x in layer.node.inputs]
    for name in {x.name for x in operands if isinstance(x, Variable) and x.name}:
        probe.watch(name, probe.tensors[name])
    sums = [(ErrorSums(), ErrorSums(), ErrorSums()) for _ in groups]
    sessions: dict[Node, Runner] = {}
    for batch, values in probe.stream(islice(evaluator.batches(), _RUNS), evaluator.runtime, "", optimized=False):
        mask = evaluator.criteria.mask_of(batch)
        for some, differences in zip(layers, sums, strict=True):
            for layer in some:
                if layer.node not in sessions:
                    sessions[layer.node] = evaluator.runtime.open(_alone(model, layer.node), optimized=False)
                exact, *others = _outputs(candidate, layer, values, sessions[layer.node])
                for difference, got in zip(differences, others, strict=True):
                    difference.add(at_real_tokens(exact, mask), at_real_tokens(got, mask))
    figures = [[one.sqnr_db if one.count else None for one in differences] for differences in sums]
    weighted = [any(layer.weighted for layer in group.layers) for group in groups]
    float_input = {site.node for sites in candidate.plan.float_inputs.values() for site in sites}
    return [
        (both, weight if has else None, None if group.names[0] in float_input else data)
        for (both, weight, data), has, group in zip(figures, weighted, groups, strict=True)
    ]


def _alone(model: Model, node: Node) -> Model:
    """The node as a model whose inputs are named by their position."""
    inputs = [Variable(str(index), FLOAT32) for index, tensor in enumerate(node.inputs) if tensor.name]
    twin = Node(node.op, node.name, node.attrs, inputs, [Variable("result", FLOAT32)])
    twin.graph = Graph(nodes=[twin], inputs=inputs, outputs=list(twin.outputs), name="layer")
    return Model(twin.graph, model.header, model.names, model.label)


def _outputs(candidate: Candidate, layer: Layer, values: dict[str, Array], session: Runner) -> list[Array]:
    solution, name = candidate.solution, layer.node.name
    operands = [tensor for tensor in layer.node.inputs if tensor.name]
    exact = {str(i): x.values if isinstance(x, Constant) else values[x.name] for i, x in enumerate(operands)}
    data = {}
    is_weight_only = any(site.node == name for site in candidate.plan.float_inputs.get(layer.data.name, ()))
    for index in () if is_weight_only else layer.data_indices:
        tensor = operands[index]
        if tensor.name not in solution.activations and tensor.producer is not None:  # its pair is before a Pad
            tensor = tensor.producer.inputs[0]
        data[str(index)] = solution.activations[tensor.name].round_trip(exact[str(index)])
    stored = solution.weights.get(name)
    weight = {} if stored is None else {str(layer.weight_index): stored.scale.dequantize(stored.levels)}
    results = [session.run(exact | changed)["result"] for changed in ({}, data | weight, weight, data)]
    if name in solution.bias_shifts:
        whole = solution.bias_shifts[name]
        for_input = solution.input_shifts.get(name, np.zeros_like(whole))
        for index, shift in enumerate((whole, whole - for_input, for_input), start=1):
            results[index] = results[index] + channel_operand(shift, channel_axis(layer))
    return results
