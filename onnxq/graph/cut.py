"""Cutting a model before some of its nodes, and joining the two parts again."""

from collections.abc import Callable

from onnxq.graph.ir import Model, Node, Tensor, node_reads, redirect, with_inner


def before(model: Model, is_boundary: Callable[[Node], bool]) -> Model:
    """A copy without the boundary nodes and all that depends on them. What those read becomes its outputs."""
    front, rest = _split_nodes(model, is_boundary)
    made_in_front = {tensor for node in front for tensor in node.outputs}
    read_by_rest = [tensor for node in rest for tensor in node_reads(node)]
    wanted = dict.fromkeys([*model.graph.outputs, *read_by_rest])
    outputs = [tensor for tensor in wanted if tensor in made_in_front]
    return model.subset(front, model.graph.inputs, outputs)


def onwards(model: Model, is_boundary: Callable[[Node], bool]) -> Model:
    """A copy of the part that `before` leaves out. What it reads of the other part becomes its inputs."""
    front, rest = _split_nodes(model, is_boundary)
    available = {tensor for node in front for tensor in node.outputs}
    available.update(model.graph.inputs)
    read_by_rest = dict.fromkeys(tensor for node in rest for tensor in node_reads(node))
    inputs = [tensor for tensor in read_by_rest if tensor in available]
    outputs = [tensor for tensor in model.graph.outputs if tensor not in available]
    return model.subset(rest, inputs, outputs)


def joined(front: Model, rest: Model, output_names: list[str]) -> Model:
    """One model with these outputs, in which `rest` reads the tensors of `front` that have its inputs' names."""
    model = front.copy()
    rest = rest.copy()
    tensors = model.tensors()
    nodes = model.nodes_by_name()
    for tensor in rest.graph.inputs:
        redirect(tensor, tensors[tensor.name])
    outputs = {tensor.name: tensor for tensor in (*model.graph.outputs, *rest.graph.outputs)}
    # Both parts may have a copy of one constant, and may have made up the same names.
    for tensor in rest.tensors().values():
        if tensor.name in tensors and tensors[tensor.name] is not tensor:
            tensor.name = model.names.fresh(tensor.name)
    for node in rest.nodes():
        if node.name in nodes:
            node.name = model.names.fresh(node.name)
    for node in rest.graph.nodes:
        node.graph = model.graph
    for name, tensor in outputs.items():
        tensor.is_output = name in output_names
    model.graph.nodes += rest.graph.nodes
    model.graph.outputs = [outputs[name] for name in output_names]
    imported = {entry.domain for entry in model.header.opset_import}
    model.header.opset_import.extend(entry for entry in rest.header.opset_import if entry.domain not in imported)
    model.tidy()
    return model


def _split_nodes(model: Model, is_boundary: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The nodes that neither are nor depend on a boundary node, and the rest."""
    front: list[Node] = []
    rest: list[Node] = []
    made_in_rest: set[Tensor] = set()
    for node in model.graph.nodes:
        if any(map(is_boundary, with_inner(node))) or not made_in_rest.isdisjoint(node_reads(node)):
            rest.append(node)
            made_in_rest.update(node.outputs)
        else:
            front.append(node)
    return front, rest
