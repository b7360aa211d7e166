"""The two hashes that tie statistics to a model. Saved files hold them, so neither may ever change."""

import hashlib
import json
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from onnxq.graph.ir import Constant, Graph, Model, Node
from onnxq.numerics.arrays import Array

_NOTES = ("doc_string", "metadata_props", "value_info")
_NAMED_FOR_PEOPLE = (onnx.NodeProto, onnx.GraphProto)


def fingerprint(source: Model) -> str:
    """A hash of a model's wiring and constants, whatever its file's layout."""
    digest = hashlib.sha256()
    wiring = ([node.kind, *(tensor.name for tensor in (*node.inputs, *node.outputs))] for node in source.nodes())
    digest.update(json.dumps(sorted(wiring)).encode())
    for name, tensor in sorted(source.tensors().items()):
        if isinstance(tensor, Constant) and not tensor.values.dtype.hasobject:
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(tensor.values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def structure_fingerprint(source: Model) -> str:
    """A hash of all else that decides a model's values: attributes, bodies, functions, opsets, types and shapes.

    Node names and order, notes, and the declared shapes of inputs and outputs change no value, and are left out.
    """
    domains = {node.domain for node in source.nodes()}
    domains |= {entry.domain for function in source.header.functions for entry in function.opset_import}
    tensors: dict[str, Any] = {}
    for name, tensor in source.tensors().items():
        if isinstance(tensor, Constant):  # `fingerprint` has the bytes of all but strings
            values = tensor.values
            tensors[name] = _array(values) if values.dtype.hasobject else [values.dtype.name, values.shape]
        elif tensor.sparse is not None:
            tensors[name] = _canonical(tensor.sparse)
    described = {
        "opsets": {entry.domain: entry.version for entry in source.header.opset_import if entry.domain in domains},
        "inputs": {tensor.name: str(tensor.dtype) for tensor in source.graph.inputs},
        "nodes": sorted(map(_node, source.graph.nodes)),
        "functions": sorted(_digest(_canonical(function)) for function in source.header.functions),
        "tensors": tensors,
    }
    return _digest(described)


def _node(node: Node) -> str:
    attributes = {name: _canonical(value) for name, value in node.attrs.items()}
    overload = "" if node.notes is None else node.notes.overload
    return _digest([node.kind, overload, _edge_names(node), attributes])


def _edge_names(owner: Node | Graph) -> list[list[str]]:
    return [[tensor.name for tensor in owner.inputs], [tensor.name for tensor in owner.outputs]]


def _canonical(value: Any) -> Any:
    """A value as plain data. Protobuf's own bytes may differ from one of its versions to the next."""
    if isinstance(value, Graph):
        return [_edge_names(value), sorted(map(_node, value.nodes))]
    if isinstance(value, onnx.TensorProto) and value.data_location != onnx.TensorProto.EXTERNAL:
        return _array(numpy_helper.to_array(value))
    if isinstance(value, Message):
        skipped = (*_NOTES, "name") if isinstance(value, _NAMED_FOR_PEOPLE) else _NOTES
        return {field.name: _canonical(inner) for field, inner in value.ListFields() if field.name not in skipped}
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float) else [_canonical(item) for item in value]


def _array(values: Array) -> list[Any]:
    content = _canonical(values.ravel()) if values.dtype.hasobject else hashlib.sha256(values.tobytes()).hexdigest()
    return [values.dtype.name, values.shape, content]


def _digest(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
