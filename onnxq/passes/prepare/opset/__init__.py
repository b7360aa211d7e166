"""Moving a model to another opset, up or down.

onnx's converter needs every shape, and cannot lower Split-18 or Gelu-20, so it does only the first step:

1. A model older than opset 7 is raised to that.
2. An op that the wanted opset lacks is written out, as far as the spec defines it by other ops.
3. Each node is converted, by `nodes.py`.
"""

import numpy as np
import onnx
from onnx import defs, helper, version_converter

from onnxq.errors import Error, one_line
from onnxq.graph.functions import expand_standard_ops
from onnxq.graph.ir import Model, Node, redirect
from onnxq.graph.shapes import infer_shapes
from onnxq.graph.to_proto import from_skeleton, skeleton
from onnxq.passes.prepare.constants import fold_constants
from onnxq.passes.prepare.opset.nodes import convert_node
from onnxq.passes.prepare.opset.rules import CannotConvert

_FIRST_NUMPY_BROADCAST = 7
_MOST_REFUSALS_SHOWN = 3


def convert_opset(model: Model, opset: int, reader: str) -> Model:
    """The model in another opset. `reader` is what needs that, for the message. The model given may be changed."""
    declared = model.opset
    if 0 < declared < _FIRST_NUMPY_BROADCAST:
        model = _raise_to_opset_7(model)
    model = _without_newer_ops(model, opset)
    infer_shapes(model)
    refusals = _convert_nodes(model, opset)
    if refusals:
        raise Error(
            f"{model.label}: got opset {declared}, expected {opset} for {reader}, and cannot convert it: "
            f"{_first_few(refusals)}. Export it with opset {opset}"
        )
    _declare_opset(model, opset)
    model.tidy()
    return model


def _raise_to_opset_7(model: Model) -> Model:
    proto, arrays = skeleton(model, as_declared=True)
    try:
        converted = version_converter.convert_version(proto, _FIRST_NUMPY_BROADCAST)
        return from_skeleton(converted, arrays, model)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as cause:
        raise Error(
            f"{model.label}: got opset {model.opset}, expected {_FIRST_NUMPY_BROADCAST} or later, and cannot convert "
            f"it: {one_line(cause)}. Export it with a later opset"
        ) from cause


def _without_newer_ops(model: Model, opset: int) -> Model:
    """The model with the ops that an opset lacks written out. A definition may use other such ops, so this repeats."""
    tried: set[str] = set()
    while True:
        ops = {node.op for node in model.nodes() if _is_standard(node, model.opset)}
        too_new = {op for op in ops - tried if not defs.has(op, opset)}
        if not too_new:
            return model
        tried = too_new
        model = expand_standard_ops(model, too_new)
        infer_shapes(model)
        _write_ranks(model)
        fold_constants(model)


def _write_ranks(model: Model) -> None:
    """Replace Size(Shape(x)) with the rank. The spec's definitions use it for axes, which must be constant."""
    for node in model.nodes():
        if node.kind != "Size":
            continue
        shape = node.inputs[0]
        rank = shape.dim(0)
        if shape.producer is not None and shape.producer.kind == "Shape" and rank is not None:
            redirect(node.outputs[0], model.constant(f"{node.name}_rank", np.array(rank, np.int64)))


def _convert_nodes(model: Model, opset: int) -> list[str]:
    """Convert every node that can be, and return a sentence about each that cannot."""
    old = model.opset
    refusals = []
    for node in model.nodes():
        if not _is_standard(node, old):
            continue
        try:
            convert_node(model, node, old, opset)
        except CannotConvert as cause:
            refusals.append(f"{node.op} node {node.name!r} {cause}")
    return refusals


def _first_few(refusals: list[str]) -> str:
    shown = "; ".join(refusals[:_MOST_REFUSALS_SHOWN])
    left_out = len(refusals) - _MOST_REFUSALS_SHOWN
    return f"{shown} (and {left_out} more)" if left_out > 0 else shown


def _declare_opset(model: Model, opset: int) -> None:
    """Write the opset into the header, with an IR version that goes with it."""
    header = model.header
    is_lowered = opset < model.opset
    other_domains = [entry for entry in header.opset_import if entry.domain]
    header.ClearField("opset_import")
    header.opset_import.extend([helper.make_opsetid("", opset), *other_domains])
    least_ir_version = helper.find_min_ir_version_for(header.opset_import, ignore_unknown=True)
    header.ir_version = least_ir_version if is_lowered else max(least_ir_version, header.ir_version)


def _is_standard(node: Node, opset: int) -> bool:
    """onnxruntime keeps a few ops of its own in ONNX's domain. They have no schema, and are left alone."""
    return not node.domain and defs.has(node.op, opset)
