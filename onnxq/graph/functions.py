"""Replacing calls of functions with the nodes that they stand for."""

from collections.abc import Collection, Iterable, Mapping

import onnx
from onnx import defs, helper, inliner, shape_inference

from onnxq.errors import Error, one_line
from onnxq.graph.ir import Model
from onnxq.graph.to_proto import from_skeleton, skeleton


def inline_local_functions(model: Model) -> Model:
    """The model with each call of its own functions replaced by the function's nodes."""
    if not model.header.functions:
        return model
    proto, arrays = skeleton(model, as_declared=True)
    imported = {entry.domain for entry in proto.opset_import}
    for function in proto.functions:
        proto.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
        imported.update(entry.domain for entry in function.opset_import)
        # The spec allows a function another opset only where its ops mean the same in the model's.
        for entry in function.opset_import:
            if not entry.domain and model.opset:
                entry.version = model.opset
    defaults = {
        (function.domain, function.name, function.overload): function.attribute_proto for function in proto.functions
    }
    _write_default_attributes(proto, defaults)
    try:
        inlined = from_skeleton(inliner.inline_local_functions(proto), arrays, model)
    except (RuntimeError, onnx.checker.ValidationError) as cause:
        raise Error(f"{model.label}: its functions cannot be inlined: {one_line(cause)}. Export it without") from cause
    used = {node.domain for node in inlined.nodes()} | {""}
    kept = [entry for entry in inlined.header.opset_import if entry.domain in used]
    inlined.header.ClearField("opset_import")
    inlined.header.opset_import.extend(kept)
    return inlined


def expand_standard_ops(model: Model, ops: Collection[str]) -> Model:
    """Spell out ops that the ONNX spec defines by simpler ones. Those that it does not are left as they are."""
    proto, arrays = skeleton(model, as_declared=True)
    _write_default_attributes(proto, {("", op, ""): _schema_defaults(op, model.opset) for op in ops})
    try:
        typed = shape_inference.infer_shapes(proto)  # several definitions depend on their inputs' types
        for stored in typed.graph.initializer:
            typed.graph.value_info.append(helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims))
        expanded = inliner.inline_selected_functions(typed, [("", op) for op in ops], inline_schema_functions=True)
    except (RuntimeError, shape_inference.InferenceError, onnx.checker.ValidationError):
        return model
    for declared, kept in zip(proto.graph.output, expanded.graph.output, strict=True):
        kept.CopyFrom(declared)
    return from_skeleton(expanded, arrays, model)


def _schema_defaults(op: str, opset: int) -> list[onnx.AttributeProto]:
    if not defs.has(op, opset):
        return []
    attributes = defs.get_schema(op, opset).attributes.values()
    return [attribute.default_value for attribute in attributes if attribute.default_value.type]


def _write_default_attributes(
    proto: onnx.ModelProto, defaults: Mapping[tuple[str, str, str], Iterable[onnx.AttributeProto]]
) -> None:
    """Write out the attributes that calls leave to their function's defaults, which onnx's inliner would drop.

    `defaults` goes by a function's domain, name and overload.
    """
    pending = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while pending:
        node = pending.pop()
        given = {attribute.name for attribute in node.attribute}
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        wanted = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(default for default in wanted if default.name not in given)
