"""Asking onnxruntime about the ops that ONNX does not define: whether it runs them, and what types they give."""

import re
from typing import Any

import numpy as np
from onnx import defs

from onnxq.errors import Error
from onnxq.graph.ir import FLOAT32, Model, Node, node_reads
from onnxq.graph.shapes import inferred_types
from onnxq.runtime.session import Runtime, Session

_LATE_KERNELS = ("DeformConv",)  # standard ops that older releases lack
_LACKS = re.compile("is not a registered function/op|No Op registered for|No opset import for")


def unsupported_ops(model: Model, runtime: Runtime) -> list[str]:
    """The kinds of node for which no kernel loads. One node is tried of each kind that ONNX does not define."""
    functions = {(function.domain, function.name) for function in model.header.functions}
    tried: dict[str, Node] = {}
    for node in (node for node in model.nodes() if not node.bodies):
        if (node.domain, node.op) not in functions and (
            node.kind in _LATE_KERNELS or not defs.has(node.op, node.domain)
        ):
            tried.setdefault(node.kind, node)
    failures = {kind: _failure(_alone(model, node), runtime) for kind, node in tried.items()}
    lacking = [kind for kind, failure in failures.items() if _LACKS.search(failure)]
    # onnxruntime has schemas for some plugins, and then fails in other words. So may a node that is taken out alone.
    doubtful = [kind for kind, failure in failures.items() if failure and kind not in lacking]
    whole = _failure(model, runtime) if doubtful else ""
    return lacking + [kind for kind in doubtful if tried[kind].op in whole]


def find_types(model: Model, runtime: Runtime) -> None:
    """Set the types that onnx cannot infer, in place: those of such an op's outputs, and of all that follows."""
    if not any(_lacks_types(node) and not defs.has(node.op, node.domain) for node in model.nodes()):
        return
    for tensor, (dtype, _) in inferred_types(model).items():
        if tensor.dtype is None:
            tensor.dtype = dtype
    answers: dict[str, dict[int, np.dtype[Any] | None]] = {}
    for node in filter(_lacks_types, model.nodes()):
        if node.bodies:  # a Loop's body returns its condition first
            returned = node.bodies[0].outputs[-len(node.outputs) :]
            types = {index: tensor.dtype for index, tensor in enumerate(returned)}
        else:
            question = _signature(node)
            if question not in answers:
                answers[question] = _output_types(model, node, runtime)
            types = answers[question]
        for index, tensor in enumerate(node.outputs):
            if tensor.dtype is None:
                tensor.dtype = types.get(index)


def _lacks_types(node: Node) -> bool:
    return any(tensor.name and tensor.dtype is None for tensor in node.outputs)


def _signature(node: Node) -> str:
    """All that decides a node's output types."""
    inputs = [tensor.name and str(tensor.dtype) for tensor in node.inputs]
    outputs = [bool(tensor.name) for tensor in node.outputs]
    return repr((node.kind, node.attrs, inputs, outputs))


def _output_types(model: Model, node: Node, runtime: Runtime) -> dict[int, np.dtype[Any] | None]:
    if any(tensor.name and tensor.dtype is None for tensor in node.inputs):
        return {}
    try:
        types = Session(_alone(model, node), runtime, optimized=False).output_types()
    except Error:  # as for a plugin
        return {}
    return {index: types.get(tensor.name) for index, tensor in enumerate(node.outputs)}


def _alone(model: Model, node: Node) -> Model:
    alone = model.subset([node], list(dict.fromkeys(node_reads(node))), [x for x in node.outputs if x.name])
    for tensor in alone.graph.inputs:
        tensor.dtype = tensor.dtype or FLOAT32
    return alone


def _failure(model: Model, runtime: Runtime) -> str:
    """Why onnxruntime cannot load a model, or nothing if it can."""
    try:
        Session(model, runtime, optimized=False)
    except Error as error:
        return str(error.__cause__)
    return ""
