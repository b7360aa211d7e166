"""Moving a model to another opset, up or down.

onnx's converter needs every shape, and cannot lower Split-18 or Gelu-20. Most ops only gain types or optional
attributes from one opset to the next, or get another default, which their schemas show. The rest have a rule in
`opset_rules.py`.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, version_converter

from onnxq.errors import Error, one_line, quoted
from onnxq.graph.functions import expand_standard_ops
from onnxq.graph.ir import Model, Node, Variable, redirect
from onnxq.graph.shapes import infer_shapes
from onnxq.graph.to_proto import from_skeleton, skeleton
from onnxq.passes.prepare.constants import fold_constants
from onnxq.passes.prepare.opset_rules import ATTRIBUTES_TO_INPUTS, LOWERINGS, RAISINGS, CannotConvert

_FIRST_NUMPY_BROADCAST = 7
# Attributes that matter only to types that the older op does not have.
_IDLE_ATTRIBUTES = ("saturate", "round_mode")


def convert_opset(model: Model, opset: int, reader: str) -> Model:
    """The model in another opset, which `reader` needs. The model given may be changed."""
    declared = model.opset
    if 0 < declared < _FIRST_NUMPY_BROADCAST:
        model = _raise_to_opset_7(model)
    model = _without_newer_ops(model, opset)
    infer_shapes(model)
    old, refusals = model.opset, []
    for node in model.nodes():
        try:
            if _is_standard(node, old):
                (_raise if opset > old else _lower)(model, node, old, opset)
                _fit_schema(node, old, opset)
        except CannotConvert as cause:
            refusals.append(f"{node.op} node {node.name!r} {cause}")
    if refusals:
        more = f" (and {len(refusals) - 3} more)" if len(refusals) > 3 else ""
        raise Error(
            f"{model.label}: got opset {declared}, expected {opset} for {reader}, and cannot convert it: "
            f"{'; '.join(refusals[:3])}{more}. Export it with opset {opset}"
        )
    others = [entry for entry in model.header.opset_import if entry.domain]
    model.header.ClearField("opset_import")
    model.header.opset_import.extend([helper.make_opsetid("", opset), *others])
    needed = helper.find_min_ir_version_for(model.header.opset_import, ignore_unknown=True)
    model.header.ir_version = needed if opset < old else max(needed, model.header.ir_version)
    model.tidy()
    return model


def _without_newer_ops(model: Model, opset: int) -> Model:
    """The model with the ops that an opset lacks spelled out, as far as the spec defines them by others."""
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
    """The spec's definitions find their axes from Size(Shape(x)), and older reductions need constant ones."""
    for node in model.nodes():
        shape = node.inputs[0].producer if node.kind == "Size" else None
        if shape is not None and shape.kind == "Shape" and (rank := node.inputs[0].dim(0)) is not None:
            redirect(node.outputs[0], model.constant(f"{node.name}_rank", np.array(rank, np.int64)))


def _raise(model: Model, node: Node, old: int, new: int) -> None:
    for version in range(old + 1, new + 1):
        _write_changing_defaults(node, version - 1, version)
        for name, dtype in ATTRIBUTES_TO_INPUTS.get((node.op, version), {}).items():
            if name in node.attrs:
                values = np.array(node.attrs.pop(name), dtype or node.inputs[0].dtype or np.float32)
                values = values.reshape(-1) if name == "k" else values
                model.set_constant(node, _input_for(name, node, version), values, name)
        if rule := RAISINGS.get((node.op, version)):
            rule(model, node)


def _lower(model: Model, node: Node, old: int, new: int) -> None:
    for version in range(old, new, -1):
        _write_changing_defaults(node, version, version - 1)
        if rule := LOWERINGS.get((node.op, version)):
            rule(model, node)
        for name in ATTRIBUTES_TO_INPUTS.get((node.op, version), {}):
            index = _input_for(name, node, version)
            values = node.constant(index)
            if values is None and node.input(index) is not None:
                raise CannotConvert(f"computes its {name} at run time")
            if values is not None and values.size:
                node.attrs[name] = values.tolist()
            node.set_input(index, Variable(""))


def _input_for(attribute: str, node: Node, version: int) -> int:
    """The index of the input that an attribute became in this opset. Such inputs come after the older ones."""
    older_inputs = len(defs.get_schema(node.op, version - 1).inputs)
    return older_inputs + list(ATTRIBUTES_TO_INPUTS[node.op, version]).index(attribute)


def _write_changing_defaults(node: Node, old: int, new: int) -> None:
    """Write out each default that the next opset has another value for."""
    before = _defaults(node.op, old)
    after = _defaults(node.op, new)
    for name in before.keys() & after.keys():
        if before[name] != after[name]:
            node.attrs.setdefault(name, before[name])


def _fit_schema(node: Node, old: int, new: int) -> None:
    if not defs.has(node.op, new):
        raise CannotConvert("has no older form")
    schema = defs.get_schema(node.op, new)
    for name in [name for name in node.attrs if name not in schema.attributes]:
        value = node.attrs.pop(name)
        default = [1] * len(value) if name == "dilations" else _defaults(node.op, old).get(name)
        if name not in _IDLE_ATTRIBUTES and value != default:
            raise CannotConvert(f"sets {name} to {value!r}")
    while len(node.inputs) > schema.max_input:
        if node.inputs.pop().name:
            raise CannotConvert(f"has more inputs than {quoted(entry.name for entry in schema.inputs)}")
    while len(node.outputs) > schema.max_output:
        if node.outputs.pop().name:
            raise CannotConvert(f"has more outputs than {quoted(entry.name for entry in schema.outputs)}")
    for verb, tensors, entries in (("takes", node.inputs, schema.inputs), ("gives", node.outputs, schema.outputs)):
        for tensor, entry in zip(tensors, entries, strict=False):
            if tensor.dtype is not None and f"tensor({_type_name(tensor.dtype)})" not in entry.types:
                raise CannotConvert(f"{verb} {_type_name(tensor.dtype)} as its {entry.name}")


def _type_name(dtype: np.dtype[Any]) -> str:
    return str(onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype))).lower()


@cache
def _defaults(op: str, opset: int) -> dict[str, Any]:
    """The attributes that have a default in an opset, with their values as a node holds them."""
    if not defs.has(op, opset):
        return {}
    stored = {name: attribute.default_value for name, attribute in defs.get_schema(op, opset).attributes.items()}
    values = {name: helper.get_attribute_value(default) for name, default in stored.items() if default.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def _is_standard(node: Node, opset: int) -> bool:
    """onnxruntime keeps a few ops of its own in ONNX's domain. They have no schema, and are left alone."""
    return not node.domain and defs.has(node.op, opset)


def _raise_to_opset_7(model: Model) -> Model:
    proto, arrays = skeleton(model, as_declared=True)
    try:
        return from_skeleton(version_converter.convert_version(proto, _FIRST_NUMPY_BROADCAST), arrays, model)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as cause:
        raise Error(
            f"{model.label}: got opset {model.opset}, expected {_FIRST_NUMPY_BROADCAST} or later, and cannot convert "
            f"it: {one_line(cause)}. Export it with a later opset"
        ) from cause
