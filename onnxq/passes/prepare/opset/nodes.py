"""Moving one node to another opset, a version at a time.

Most ops only gain types or optional attributes from one opset to the next, or get another default, which their schemas
show. Some attributes become inputs, which `rules.py` lists. The rest have a rule in `raisings.py` or `lowerings.py`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from onnxq.errors import quoted
from onnxq.graph.ir import Model, Node, Tensor, Variable
from onnxq.passes.prepare.opset.lowerings import LOWERINGS
from onnxq.passes.prepare.opset.raisings import RAISINGS
from onnxq.passes.prepare.opset.rules import ATTRIBUTES_TO_INPUTS, CannotConvert

# Attributes that matter only to types that the older op does not have.
_IDLE_ATTRIBUTES = ("saturate", "round_mode")


def convert_node(model: Model, node: Node, old: int, new: int) -> None:
    """Make a node mean in opset `new` what it means in `old`, or raise `CannotConvert`."""
    if new > old:
        for version in range(old + 1, new + 1):
            _raise_to(model, node, version)
    else:
        for version in range(old, new, -1):
            _lower_from(model, node, version)
    _fit_schema(node, old, new)


def _raise_to(model: Model, node: Node, version: int) -> None:
    _write_changing_defaults(node, version - 1, version)
    _attributes_to_inputs(model, node, version)
    if rule := RAISINGS.get((node.op, version)):
        rule(model, node)


def _lower_from(model: Model, node: Node, version: int) -> None:
    _write_changing_defaults(node, version, version - 1)
    if rule := LOWERINGS.get((node.op, version)):
        rule(model, node)
    _inputs_to_attributes(node, version)


def _attributes_to_inputs(model: Model, node: Node, version: int) -> None:
    for name, dtype in ATTRIBUTES_TO_INPUTS.get((node.op, version), {}).items():
        if name not in node.attrs:
            continue
        values = np.array(node.attrs.pop(name), dtype or node.inputs[0].dtype or np.float32)
        if name == "k":  # TopK takes it as a vector of one
            values = values.reshape(-1)
        model.set_constant(node, _input_for(name, node, version), values, name)


def _inputs_to_attributes(node: Node, version: int) -> None:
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
    """Drop the attributes, inputs and outputs that the op lacks in the new opset. Refuse a node that uses one."""
    if not defs.has(node.op, new):
        raise CannotConvert("has no older form")
    schema = defs.get_schema(node.op, new)

    unknown_attributes = [name for name in node.attrs if name not in schema.attributes]
    for name in unknown_attributes:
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

    _require_types(node.inputs, schema.inputs, "takes")
    _require_types(node.outputs, schema.outputs, "gives")


def _require_types(tensors: Sequence[Tensor], entries: Sequence[defs.OpSchema.FormalParameter], verb: str) -> None:
    for tensor, entry in zip(tensors, entries, strict=False):
        if tensor.dtype is None:
            continue
        type_name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(tensor.dtype)).lower()
        if f"tensor({type_name})" not in entry.types:
            raise CannotConvert(f"{verb} {type_name} as its {entry.name}")


@cache
def _defaults(op: str, opset: int) -> dict[str, Any]:
    """The attributes that have a default in an opset, with their values as a node holds them."""
    if not defs.has(op, opset):
        return {}
    defaults = {}
    for name, attribute in defs.get_schema(op, opset).attributes.items():
        if attribute.default_value.type:
            value = helper.get_attribute_value(attribute.default_value)
            defaults[name] = value.decode() if isinstance(value, bytes) else value
    return defaults
