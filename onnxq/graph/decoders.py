"""A decoder's two forms: one file for its first step and one for its later ones, or both merged under an If."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from onnxq.errors import Error, quoted
from onnxq.graph.external_data import location_of, point_outside
from onnxq.graph.from_proto import from_proto
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Constant, Model, Node, Tensor, upstream_of
from onnxq.graph.layers import REARRANGING_OPS
from onnxq.graph.state import state_role
from onnxq.graph.to_proto import skeleton
from onnxq.numerics.arrays import Array

_SWITCH = "use_cache_branch"


def merged(first_step: Model, later_steps: Model) -> Model:
    """One model that runs `later_steps` where its last input is true, and `first_step` where it is false."""
    if first_step.opset != later_steps.opset:
        raise Error(
            f"{later_steps.label}: got opset {later_steps.opset}, expected {first_step.opset}. Export both again"
        )
    arrays: dict[str, Array] = {}
    first = _with_arrays_in(arrays, first_step)
    later = _with_arrays_in(arrays, later_steps)
    inputs = {info.name: info for info in (*first.graph.input, *later.graph.input)}
    outputs = list(first.graph.output)

    # What later steps do not give, such as the keys of the encoder's output, stays as it was.
    given = {info.name: info for info in later.graph.output}
    past = {state_role(info.name): info.name for info in later.graph.input}
    for info in outputs:
        if info.name not in given:
            if state_role(info.name) not in past:
                raise Error(f"{later_steps.label}: got no output {info.name!r}, which {first_step.label} has")
            later.graph.node.append(helper.make_node("Identity", [past[state_role(info.name)]], [info.name]))

    def branch(graph: onnx.GraphProto, name: str) -> onnx.GraphProto:
        return helper.make_graph(graph.node, name, [], outputs, graph.initializer, value_info=graph.value_info)

    branches: dict[str, Any] = {
        "then_branch": branch(later.graph, "later_steps"),
        "else_branch": branch(first.graph, "first_step"),
    }
    choice = helper.make_node("If", [_SWITCH], [info.name for info in outputs], "steps", **branches)
    switch = helper.make_tensor_value_info(_SWITCH, onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], first.graph.name, [*inputs.values(), switch], outputs)
    first.graph.CopyFrom(graph)
    model = from_proto(first, lambda stored: arrays[location_of(stored)], first_step.label)
    model.files = [*first_step.files, *later_steps.files]
    return model


def _with_arrays_in(arrays: dict[str, Array], model: Model) -> onnx.ModelProto:
    """A skeleton whose large tensors are found by their location, as two models may use one name."""
    proto, own_arrays = skeleton(inline_local_functions(model.copy()), as_declared=True)
    for stored in proto.graph.initializer:
        if stored.name in own_arrays:
            location = str(len(arrays))
            arrays[location] = own_arrays[stored.name]
            point_outside(stored, location, 0, arrays[location].nbytes)
    return proto


def one_branch(
    decoder: Model, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto], *, has_cache: bool
) -> Model:
    """A copy of a merged decoder that is only one of its branches, with these inputs and outputs."""
    model = decoder.copy()
    graph = model.graph
    choice = _switched_if(model)
    branch = choice.attrs["then_branch" if has_cache else "else_branch"]
    results = list(choice.outputs)
    choice.attrs = {name: body for name, body in choice.attrs.items() if body is not branch}
    choice.detach()
    for node in branch.nodes:
        node.graph = graph
    graph.nodes += branch.nodes
    for inner, result in zip(branch.outputs, results, strict=True):
        inner.is_output = False
        model.add(graph, "Identity", [inner], result)

    edges = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    if missing := [info.name for info in (*inputs, *outputs) if info.name not in edges]:
        raise _mismatch(decoder, missing)
    for tensor in graph.outputs:
        tensor.is_output = False
    graph.inputs = [_declared(edges[info.name], info) for info in inputs]
    graph.outputs = [_declared(edges[info.name], info) for info in outputs]
    for tensor in graph.outputs:
        tensor.is_output = True
    model.tidy()

    unfed = [tensor for tensor in edges.values() if tensor.outputs and not tensor.producer]
    if missing := [tensor.name for tensor in unfed if tensor not in graph.inputs]:
        raise _mismatch(decoder, missing)
    return model


def _switched_if(model: Model) -> Node:
    for node in model.graph.nodes:
        if node.kind == "If" and upstream_of(node.inputs[0], REARRANGING_OPS) in model.graph.inputs:
            return node
    raise Error(f"{model.label}: got no If on an input, expected a merged decoder. Move it out of the folder")


def _declared(tensor: Tensor, info: onnx.ValueInfoProto) -> Tensor:
    assert not isinstance(tensor, Constant)
    tensor.declared = info
    return tensor


def _mismatch(decoder: Model, names: Sequence[str]) -> Error:
    return Error(
        f"{decoder.label}: got other inputs or outputs than the decoders beside it have ({quoted(names, 3)}), "
        "expected one export. Export them again, or move those out of the folder"
    )
