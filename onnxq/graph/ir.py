"""onnx-graphsurgeon's nodes and tensors, typed and hashable, and a model that holds them.

Every tensor and node has a name that is unique across all subgraphs, so plans and statistics can go by name. A
constant's array is never written to: copies of a model share arrays, and an edit puts in a new constant.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.errors import Error
from onnxq.numerics.arrays import Array

Shape = Sequence[int | str | None]
FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)


class Tensor(gs.Tensor):
    """An edge of the graph. Its `inputs` hold the node that makes it, and its `outputs` those that read it."""

    name: str
    inputs: list[Node]
    outputs: list[Node]
    dtype: np.dtype[Any] | None
    shape: Shape | None
    is_output = False
    """Whether a graph or a subgraph returns it."""
    origin = ""
    """The source model's tensor that it stands for, where a rewrite made it."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def readers(self) -> list[Node]:
        """The nodes that read its values, each once. Shape and Size read none."""
        return [node for node in dict.fromkeys(self.outputs) if node.kind not in ("Shape", "Size")]

    @property
    def only_reader(self) -> Node | None:
        """The one node that sees its values, if nothing else does."""
        readers = self.readers
        return readers[0] if len(readers) == 1 and not self.is_output else None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(length, int) for length in self.shape)

    def dim(self, axis: int) -> int | None:
        """The length of an axis, where the graph fixes it."""
        if self.shape is None or not -len(self.shape) <= axis < len(self.shape):
            return None
        length = self.shape[axis]
        return length if isinstance(length, int) else None


class Variable(Tensor, gs.Variable):
    """A tensor whose values come at run time."""

    declared: onnx.ValueInfoProto | None = None
    """How the source described a graph's input or output. Only this can hold sequence, map and optional types."""
    sparse: onnx.SparseTensorProto | None = None
    """A sparse initializer, carried through as it is."""

    def __init__(self, name: str, dtype: np.dtype[Any] | None = None, shape: Shape | None = None) -> None:
        gs.Variable.__init__(self, name, dtype, shape)


class Constant(Tensor, gs.Constant):
    """A tensor whose values the model holds."""

    values: Array

    def __init__(self, name: str, values: Array) -> None:
        gs.Constant.__init__(self, name, np.asarray(values))


class Node(gs.Node):
    """One op, with its attributes and its tensors."""

    op: str
    name: str
    domain: str
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    graph: Graph
    aliases: tuple[str, ...] = ()
    """The source model's names for it, for its first output, and for the nodes folded into it."""
    source_op = ""
    """The op of the source model that it was written out of, where that was another."""
    notes: onnx.NodeProto | None = None
    """The source's doc string, metadata and overload."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def kind(self) -> str:
        """The op type, with its domain where that is not ONNX's own, so that a custom `Conv` matches no rule."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    def input(self, index: int) -> Tensor | None:
        """An optional input, or None where it is left out."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def constant(self, index: int) -> Array | None:
        """An input's values, or None where it is left out or computed."""
        tensor = self.input(index)
        return tensor.values if isinstance(tensor, Constant) else None

    def set_input(self, index: int, tensor: Tensor) -> None:
        """Set an input. Any optional ones before it that the node lacks are marked as left out."""
        while len(self.inputs) <= index:
            self.inputs.append(Variable(""))
        self.inputs[index] = tensor

    def other_input(self, tensor: Tensor) -> Tensor:
        """The operand of a binary op that is not `tensor`."""
        return self.inputs[1] if self.inputs[0] is tensor else self.inputs[0]

    def detach(self) -> None:
        """Take it out of the graph's wiring. `Model.tidy` then drops it."""
        self.inputs.clear()
        self.outputs.clear()


class Graph(gs.Graph):
    """A model's main graph, or the body of an If, Loop or Scan."""

    name: str
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    owner: Node | None = None
    """The If, Loop or Scan whose body this is."""
    notes: onnx.GraphProto | None = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def walk(self) -> Iterator[Node]:
        """Every node, each control-flow node after the nodes of its bodies."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node


class Names:
    """Hands out names that nothing else in a model has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._suffixes[wish] = self._suffixes.get(wish, 0) + 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._taken.add(name)
        return name

    def copy(self) -> Names:
        return Names(self._taken)


@dataclass
class Model:
    """An ONNX model in the form that the passes read and edit."""

    graph: Graph
    header: onnx.ModelProto
    """The ModelProto without its graph: versions, metadata and functions."""
    names: Names
    label: str = "the model"
    """What messages call it."""
    files: list[Path] = field(default_factory=list)
    """The file that it was read from, then its sidecars."""

    @property
    def name(self) -> str:
        """What reports call it."""
        return self.files[0].name if self.files else self.label

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.header.opset_import if not entry.domain), 0)

    def nodes(self) -> list[Node]:
        return list(self.graph.walk())

    def graphs(self) -> list[Graph]:
        return [self.graph, *(body for node in self.graph.walk() for body in node.bodies)]

    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.walk()}

    def tensors(self) -> dict[str, Tensor]:
        edges = [tensor for graph in self.graphs() for tensor in (*graph.inputs, *graph.outputs)]
        edges += [tensor for node in self.graph.walk() for tensor in (*node.inputs, *node.outputs)]
        return {tensor.name: tensor for tensor in edges if tensor.name}

    def constant(self, name: str, values: Array) -> Constant:
        return Constant(self.names.fresh(name), values)

    def variable(self, name: str, dtype: np.dtype[Any] | None = None, shape: Shape | None = None) -> Variable:
        return Variable(self.names.fresh(name), dtype, shape)

    def add(
        self, graph: Graph, op: str, inputs: Sequence[Tensor | Array], output: Tensor | str, **attrs: Any
    ) -> Tensor:
        """Add a node with one output, anywhere in the order, and return that output. Arrays become constants."""
        if isinstance(output, str):
            output = self.variable(output)
        operands = [
            operand if isinstance(operand, Tensor) else self.constant(f"{output.name}_operand", operand)
            for operand in inputs
        ]
        node = Node(op, self.names.fresh(f"{output.name}_{op}"), attrs, operands, [output], "")
        node.graph = graph
        graph.nodes.append(node)
        return output

    def set_constant(self, node: Node, index: int, values: Array, name: str | None = None) -> None:
        """Give one input new values. It keeps its name unless another node still reads the old ones."""
        old = node.input(index)
        if isinstance(old, Constant) and len(old.outputs) == 1:
            node.set_input(index, Constant(old.name, values))
        else:
            wished_name = old.name if old else f"{node.name}_{name or index}"
            node.set_input(index, self.constant(wished_name, values))

    def tidy(self) -> None:
        """Drop the nodes that no output depends on, and sort the rest, keeping their order where it is valid."""
        _tidy(self.graph, self.label)

    def subset(self, nodes: list[Node], inputs: list[Tensor], outputs: list[Tensor]) -> Model:
        """A copy that holds only these nodes."""
        graph = Graph(nodes=nodes, inputs=inputs, outputs=outputs, name=self.graph.name)
        subset = replace(self, graph=graph).copy()
        for tensor in subset.graph.outputs:
            tensor.is_output = True
        return subset

    def copy(self) -> Model:
        header = onnx.ModelProto()
        header.CopyFrom(self.header)
        return Model(_copy_graph(self.graph, {}), header, self.names.copy(), self.label, self.files)


def with_inner(node: Node) -> list[Node]:
    """A node, and every node of its bodies."""
    return [node, *(inner for body in node.bodies for inner in body.walk())]


def node_reads(node: Node) -> list[Tensor]:
    """The tensors other than constants that a node or its bodies read."""
    inputs = (tensor for inner in with_inner(node) for tensor in inner.inputs)
    return [tensor for tensor in inputs if tensor.name and not isinstance(tensor, Constant)]


def upstream_of(tensor: Tensor, ops: Container[str]) -> Tensor:
    """Walk up from a tensor through the first inputs of these ops, and return the tensor where that ends."""
    while tensor.producer is not None and tensor.producer.kind in ops:
        tensor = tensor.producer.inputs[0]
    return tensor


def redirect(old: Tensor, new: Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    for node in dict.fromkeys(old.outputs):
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def _tidy(graph: Graph, label: str) -> None:
    needs = _dependencies(graph, label)
    live = []
    for node in graph.nodes:
        if node in needs:
            live.append(node)
        else:
            for dead in with_inner(node):
                dead.detach()
    graph.nodes = _in_dependency_order(live, needs, label)


def _dependencies(graph: Graph, label: str) -> dict[Node, list[Node]]:
    """Each node that the graph's outputs depend on, with the nodes that it needs. It tidies their bodies on the way."""

    def producers(tensors: Iterable[Tensor]) -> list[Node]:
        return [tensor.inputs[0] for tensor in tensors if tensor.inputs and tensor.inputs[0].graph is graph]

    needs: dict[Node, list[Node]] = {}
    pending = producers(graph.outputs)
    while pending:
        node = pending.pop()
        if node not in needs:
            needs[node] = producers(node.inputs)
            for body in node.bodies:
                _tidy(body, label)
                needs[node] += producers(tensor for inner in body.walk() for tensor in inner.inputs)
            pending += needs[node]
    return needs


def _in_dependency_order(nodes: list[Node], needs: dict[Node, list[Node]], label: str) -> list[Node]:
    """A depth-first sort with a stack of its own, as graphsurgeon's recurses and fails on long chains."""
    ordered: dict[Node, None] = {}
    started: set[Node] = set()
    for root in nodes:
        if root in ordered:
            continue
        stack = [(root, iter(needs[root]))]
        while stack:
            node, unvisited = stack[-1]
            started.add(node)
            needed = next((other for other in unvisited if other not in ordered), None)
            if needed is None:
                stack.pop()
                ordered[node] = None
            elif needed in started:
                raise Error(f"{label} is not a valid model: node {needed.name!r} depends on its own output")
            else:
                stack.append((needed, iter(needs[needed])))
    return list(ordered)


def _copy_graph(graph: Graph, copies: dict[Tensor, Tensor]) -> Graph:
    """`copies` holds the copy of each tensor so far. Bodies share it with the graphs that enclose them."""
    inputs = _copy_tensors(graph.inputs, copies)
    outputs = _copy_tensors(graph.outputs, copies)
    result = Graph(inputs=inputs, outputs=outputs, name=graph.name)
    result.notes = graph.notes
    for node in graph.nodes:
        copied = _copy_node(node, copies)
        copied.graph = result
        result.nodes.append(copied)
    return result


def _copy_node(node: Node, copies: dict[Tensor, Tensor]) -> Node:
    attrs = {
        name: _copy_graph(value, copies) if isinstance(value, Graph) else value for name, value in node.attrs.items()
    }
    inputs = _copy_tensors(node.inputs, copies)
    outputs = _copy_tensors(node.outputs, copies)
    copied = Node(node.op, node.name, attrs, inputs, outputs, node.domain)
    copied.aliases = node.aliases
    copied.source_op = node.source_op
    copied.notes = node.notes
    for body in copied.bodies:
        body.owner = copied
    return copied


def _copy_tensors(tensors: Sequence[Tensor], copies: dict[Tensor, Tensor]) -> list[Tensor]:
    for tensor in tensors:
        if tensor in copies:
            continue
        copied: Tensor
        if isinstance(tensor, Constant):
            copied = Constant(tensor.name, tensor.values)
        else:
            copied = Variable(tensor.name, tensor.dtype, tensor.shape)
            copied.declared = tensor.declared
            copied.sparse = tensor.sparse
            copied.is_output = tensor.is_output
        copied.origin = tensor.origin
        copies[tensor] = copied
    return [copies[tensor] for tensor in tensors]
