"""Asking onnxruntime about the ops that ONNX does not define: whether it runs them, and what types they give."""

import re
from typing import Any

import numpy as np
from onnx import defs

from onnxq.errors import Error
from onnxq.graph.ir import FLOAT32, Model, Node, node_reads
from onnxq.graph.shapes import inferred_types
from onnxq.runtime.ort_backends import Runtime

_LATE_KERNELS = ("DeformConv",)  # standard ops that older releases lack
_NO_KERNEL = re.compile("is not a registered function/op|No Op registered for|No opset import for")

_OutputTypes = dict[int, np.dtype[Any] | None]
"""The types of a node's outputs, by position."""


def unsupported_ops(model: Model, runtime: Runtime) -> list[str]:
    """The kinds of node for which no kernel loads. One node is tried of each kind that ONNX does not define."""
    tried = _one_of_each_unusual_kind(model)
    failures = {kind: _load_failure(_alone(model, node), runtime) for kind, node in tried.items()}
    lacking = [kind for kind, failure in failures.items() if _NO_KERNEL.search(failure)]
    # onnxruntime has schemas for some plugins, and then fails with another message. So may a supported node that is
    # taken out of its graph, so such a kind counts only if the whole model fails on it too.
    doubtful = [kind for kind, failure in failures.items() if failure and kind not in lacking]
    whole_failure = _load_failure(model, runtime) if doubtful else ""
    return lacking + [kind for kind in doubtful if tried[kind].op in whole_failure]


def find_types(model: Model, runtime: Runtime) -> None:
    """Set the types that onnx cannot infer, in place: those of a custom op's outputs, and of all that follows."""
    if not any(_lacks_types(node) and not defs.has(node.op, node.domain) for node in model.nodes()):
        return
    for tensor, (dtype, _) in inferred_types(model).items():
        if tensor.dtype is None:
            tensor.dtype = dtype
    known: dict[str, _OutputTypes] = {}
    for node in filter(_lacks_types, model.nodes()):
        if node.bodies:
            types = _types_from_body(node)
        else:
            signature = _signature(node)
            if signature not in known:
                known[signature] = _types_from_runtime(model, node, runtime)
            types = known[signature]
        for index, tensor in enumerate(node.outputs):
            if tensor.dtype is None:
                tensor.dtype = types.get(index)


def _one_of_each_unusual_kind(model: Model) -> dict[str, Node]:
    functions = {(function.domain, function.name) for function in model.header.functions}
    found: dict[str, Node] = {}
    for node in model.nodes():
        if node.bodies or (node.domain, node.op) in functions:
            continue
        if node.kind in _LATE_KERNELS or not defs.has(node.op, node.domain):
            found.setdefault(node.kind, node)
    return found


def _lacks_types(node: Node) -> bool:
    return any(tensor.name and tensor.dtype is None for tensor in node.outputs)


def _signature(node: Node) -> str:
    """All that decides a node's output types."""
    inputs = [tensor.name and str(tensor.dtype) for tensor in node.inputs]
    outputs = [bool(tensor.name) for tensor in node.outputs]
    return repr((node.kind, node.attrs, inputs, outputs))


def _types_from_body(node: Node) -> _OutputTypes:
    returned = node.bodies[0].outputs[-len(node.outputs) :]  # a Loop's body returns its condition first
    return {index: tensor.dtype for index, tensor in enumerate(returned)}


def _types_from_runtime(model: Model, node: Node, runtime: Runtime) -> _OutputTypes:
    if any(tensor.name and tensor.dtype is None for tensor in node.inputs):
        return {}
    try:
        types = runtime.open(_alone(model, node), optimized=False).output_types()
    except Error:  # as for a plugin
        return {}
    return {index: types.get(tensor.name) for index, tensor in enumerate(node.outputs)}


def _alone(model: Model, node: Node) -> Model:
    """A model of this one node."""
    inputs = list(dict.fromkeys(node_reads(node)))
    outputs = [tensor for tensor in node.outputs if tensor.name]
    alone = model.subset([node], inputs, outputs)
    for tensor in alone.graph.inputs:
        tensor.dtype = tensor.dtype or FLOAT32
    return alone


def _load_failure(model: Model, runtime: Runtime) -> str:
    """Why onnxruntime cannot load a model, or nothing if it can."""
    try:
        runtime.open(model, optimized=False)
    except Error as error:
        return str(error.__cause__)
    return ""
