"""From ONNX's protobuf to a `Model`.

graphsurgeon's importer drops metadata, sparse tensors, sequence types and several kinds of attribute, so its objects
are built here instead. Nothing refers back to the source proto, whose memory can then be freed.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, helper, numpy_helper

from onnxq.errors import Error, one_line
from onnxq.graph.ir import Constant, Graph, Model, Names, Node, Shape, Tensor, Variable
from onnxq.numerics.arrays import Array

ExternalReader = Callable[[onnx.TensorProto], Array]
Proto = TypeVar("Proto", bound=Message)

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def from_proto(proto: onnx.ModelProto, read_external: ExternalReader, label: str) -> Model:
    """The model in a proto, with unique names and its nodes sorted."""
    header = copy_without(proto, "graph", "training_info", "opset_import")
    versions = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    header.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in versions.items())
    header.ir_version = max(header.ir_version, 4)  # below 4, every initializer must also be an input
    model = Model(Graph(), header, Names(_all_names(proto.graph)), label)
    importer = _Importer(model, read_external)
    for function in header.functions:
        for node in function.node:
            for attribute in node.attribute:
                importer.embed(attribute)
    importer.fill(model.graph, proto.graph, ChainMap())
    model.tidy()
    return model


def type_and_shape(info: onnx.ValueInfoProto) -> tuple[np.dtype[Any] | None, Shape | None]:
    """A tensor's type and shape, each None where unknown."""
    tensor_type = info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type) if tensor_type.elem_type else None
    if not tensor_type.HasField("shape"):
        return dtype, None
    return dtype, [_length_or_name(dim) for dim in tensor_type.shape.dim]


def _length_or_name(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:  # some exporters write -1 for a dynamic axis
        return dim.dim_value
    return dim.dim_param or None


def copy_without(proto: Proto, *skipped: str) -> Proto:
    """A copy of a protobuf message, without some of its fields."""
    fields = {field.name: value for field, value in proto.ListFields() if field.name not in skipped}
    return type(proto)(**fields)


class _Importer:
    """Builds a model's graphs from their protos, and renames whatever repeats a name."""

    def __init__(self, model: Model, read_external: ExternalReader) -> None:
        self._model = model
        self._read_external = read_external
        self._tensor_names: set[str] = set()
        self._node_names: set[str] = set()

    def fill(self, graph: Graph, proto: onnx.GraphProto, outer: ChainMap[str, Tensor]) -> None:
        """Give an empty graph the contents of a proto. `outer` holds the tensors of the graphs that enclose it."""
        scope = outer.new_child()
        graph.name = proto.name or "graph"
        graph.notes = onnx.GraphProto(doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)
        nodes = self._declare(graph, proto, scope.maps[0])
        for source in nodes:
            graph.nodes.append(self._node(source, graph, scope))
        for info in proto.output:
            graph.outputs.append(self._output(info, graph, scope))
        for info in proto.value_info:
            tensor = scope.get(info.name)
            if isinstance(tensor, Variable) and tensor.dtype is None:
                tensor.dtype = type_and_shape(info)[0]  # stored shapes are often stale, so only the type is believed

    def embed(self, attribute: AttributeProto) -> None:
        """Bring a tensor attribute's data in from its sidecar, which the output will not have."""
        if attribute.t.data_location == onnx.TensorProto.EXTERNAL:
            attribute.t.CopyFrom(numpy_helper.from_array(self._array(attribute.t), attribute.t.name))

    def _declare(self, graph: Graph, proto: onnx.GraphProto, local: Any) -> list[onnx.NodeProto]:
        """Put each of a graph's tensors in `local`, and return its nodes other than Constants.

        Tensors are made before any node, as a file's nodes may come in any order.
        """
        for stored in proto.initializer:
            local[stored.name] = Constant(self._unique(stored.name), self._array(stored))
        for sparse in proto.sparse_initializer:
            dtype = helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
            tensor = Variable(self._unique(sparse.values.name), dtype, list(sparse.dims))
            tensor.sparse = copy_without(sparse)
            local[sparse.values.name] = tensor
        for info in proto.input:
            if info.name not in local:
                dtype_given, shape = type_and_shape(info)
                tensor = Variable(self._unique(info.name), dtype_given, shape)
                tensor.declared = copy_without(info)
                local[info.name] = tensor
                graph.inputs.append(tensor)
        nodes = []
        for node in proto.node:
            values = self._constant_value(node)
            for name in filter(None, node.output):
                if name in local:
                    raise Error(f"{self._model.label} is not a valid model: it defines the tensor {name!r} twice")
                unique_name = self._unique(name)
                local[name] = Variable(unique_name) if values is None else Constant(unique_name, values)
            if values is None:
                nodes.append(node)
        return nodes

    def _node(self, source: onnx.NodeProto, graph: Graph, scope: ChainMap[str, Tensor]) -> Node:
        name = source.name
        if not name or name in self._node_names:
            name = self._model.names.fresh(name or "_".join([source.op_type, *source.output[:1]]))
        self._node_names.add(name)
        inputs = [self._find(input_name, scope) for input_name in source.input]
        outputs = [self._find(output_name, scope) for output_name in source.output]
        attrs = {attribute.name: self._attribute(attribute, scope) for attribute in source.attribute}
        node = Node(source.op_type, name, attrs, inputs, outputs, _domain(source.domain))
        node.graph = graph
        aliases = filter(None, (name, source.name, *source.output[:1]))
        node.aliases = tuple(dict.fromkeys(aliases))
        if source.doc_string or source.overload or source.metadata_props:
            node.notes = copy_without(source, "input", "output", "name", "op_type", "domain", "attribute")
        for body in node.bodies:
            body.owner = node
        return node

    def _output(self, info: onnx.ValueInfoProto, graph: Graph, scope: ChainMap[str, Tensor]) -> Tensor:
        tensor = self._find(info.name, scope)
        is_body = graph is not self._model.graph
        is_made_here = tensor.producer is not None and tensor.producer.graph is graph
        if isinstance(tensor, Constant) or (is_body and not is_made_here):
            # Constants all move to the main graph, and a body may only return what it made.
            name = self._model.names.fresh(tensor.name)
            if not is_body:  # the model's output keeps its name, and the constant takes the fresh one
                name, tensor.name = tensor.name, name
            tensor = self._model.add(graph, "Identity", [tensor], Variable(name))
        tensor.is_output = True
        if tensor.declared is None:
            tensor.declared = copy_without(info)
            tensor.dtype = type_and_shape(info)[0]
        return tensor

    def _attribute(self, attribute: AttributeProto, scope: ChainMap[str, Tensor]) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            body = Graph()
            self.fill(body, attribute.g, scope)
            return body
        if attribute.type == AttributeProto.STRING:
            return attribute.s.decode(errors="surrogateescape")
        if attribute.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS) or attribute.floats:
            return helper.get_attribute_value(attribute)
        opaque = copy_without(attribute)
        self.embed(opaque)
        return opaque

    def _constant_value(self, node: onnx.NodeProto) -> Array | None:
        if node.op_type != "Constant" or _domain(node.domain) or len(node.attribute) != 1:
            return None
        attribute = node.attribute[0]
        if attribute.name in _CONSTANT_TYPES:
            return np.array(helper.get_attribute_value(attribute), _CONSTANT_TYPES[attribute.name])
        return self._array(attribute.t) if attribute.name == "value" else None

    def _array(self, stored: onnx.TensorProto) -> Array:
        try:
            if stored.data_location == onnx.TensorProto.EXTERNAL:
                return self._read_external(stored)
            return numpy_helper.to_array(stored)
        except (ValueError, TypeError, KeyError) as cause:
            raise Error(
                f"{self._model.label} is damaged: tensor {stored.name!r} cannot be read ({one_line(cause)}). "
                "Export it again"
            ) from cause

    def _find(self, name: str, scope: ChainMap[str, Tensor]) -> Tensor:
        if not name:
            return Variable("")
        if name not in scope:
            raise Error(f"{self._model.label} is not a valid model: nothing in it makes the tensor {name!r}")
        return scope[name]

    def _unique(self, name: str) -> str:
        """The name, or a fresh one where a sibling branch has used it."""
        if name in self._tensor_names:
            return self._model.names.fresh(name)
        self._tensor_names.add(name)
        return name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _all_names(graph: onnx.GraphProto) -> Iterator[str]:
    for values in (graph.input, graph.output, graph.initializer):
        yield from (value.name for value in values)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield node.name
        yield from node.output
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _all_names(attribute.g)
