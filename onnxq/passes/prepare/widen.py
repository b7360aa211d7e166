"""Turning a model that is FP16 or BF16 into FP32 inside, so that calibration sees no overflow."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxq.graph.from_proto import copy_without
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor, redirect
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.prepare.fused_ops import fused_nodes

_FULL = onnx.TensorProto.FLOAT
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def without_bfloat16(source: Model) -> Model:
    """The model itself, or an FP32 copy if it has BF16, which onnxruntime can neither compute in nor be fed."""
    casts = (node.attrs.get("to") == onnx.TensorProto.BFLOAT16 for node in source.nodes() if node.kind == "Cast")
    if not any(casts) and all(tensor.dtype != BFLOAT16 for tensor in source.tensors().values()):
        return source
    model = inline_local_functions(source.copy())
    infer_shapes(model)
    for tensor in (*model.graph.inputs, *model.graph.outputs):
        if tensor.dtype == BFLOAT16:
            _retype(tensor)
    for node in (node for node in model.nodes() if not node.domain):
        _widen_attributes(node, _HALVES[1:])
    widen_half_precision(model, (BFLOAT16,))
    return model


def restore_bfloat16_interface(model: Model, source: Model) -> None:
    """Give the inputs and outputs that are BF16 in the source that type again, in place."""
    tensors = model.tensors()
    for given in (x for x in (*source.graph.inputs, *source.graph.outputs) if x.dtype == BFLOAT16):
        if (tensor := tensors[given.name]).dtype != BFLOAT16:
            tensor.dtype, tensor.declared = BFLOAT16, given.declared
            _widen_around(model, tensor, custom=())
    shield_recurrent_ops(model)
    model.tidy()


def widen_half_precision(model: Model, dtypes: Sequence[np.dtype[Any]] = (FLOAT16, BFLOAT16)) -> None:
    """Make these types FP32, in place. The inputs and outputs of the model and of custom ops keep their types."""
    halves = {
        x
        for x in model.tensors().values()
        if any(x.dtype == one for one in dtypes) and getattr(x, "sparse", None) is None
    }
    if not halves:
        return
    nodes = model.nodes()
    fixed = {*model.graph.inputs, *model.graph.outputs}
    custom = {node for node in nodes if node.domain} - set(fused_nodes(model))
    for node in nodes:
        if node in custom:
            fixed.update(node.outputs)
        else:
            _widen_attributes(node, list(map(onnx.helper.np_dtype_to_tensor_dtype, dtypes)))
    for tensor in [tensor for tensor in model.tensors().values() if tensor in halves]:
        custom_readers = [(node, list(node.inputs)) for node in dict.fromkeys(tensor.outputs) if node in custom]
        if isinstance(tensor, Constant):
            name = model.names.fresh(tensor.name) if custom_readers else tensor.name
            redirect(tensor, Constant(name, tensor.values.astype(np.float32)))
        elif tensor in fixed or custom_readers:
            _widen_around(model, tensor, custom)
        else:
            _retype(tensor)
        for node, inputs in custom_readers:
            for index in (index for index, old in enumerate(inputs) if old is tensor):
                node.set_input(index, tensor)
    model.tidy()


def _widen_around(model: Model, tensor: Tensor, custom: Container[Node]) -> None:
    """Leave `tensor` in its type, with a Cast between it and the standard ops on either side."""
    wide, producer = model.variable(f"{tensor.name}_fp32", FLOAT32, tensor.shape), tensor.producer
    redirect(tensor, wide)
    if producer is None or producer in custom:
        model.add(model.graph if producer is None else producer.graph, "Cast", [tensor], wide, to=_FULL)
    else:
        producer.outputs[list(producer.outputs).index(tensor)] = wide
        model.add(
            producer.graph, "Cast", [wide], tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        )


def _retype(tensor: Tensor) -> None:
    tensor.dtype = FLOAT32
    if tensor.declared is not None:
        tensor.declared = copy_without(tensor.declared)
        tensor.declared.type.tensor_type.elem_type = _FULL


def _widen_attributes(node: Node, kinds: Sequence[int]) -> None:
    for name, value in node.attrs.items():
        if name in ("to", "dtype") and value in kinds:
            node.attrs[name] = _FULL
        elif isinstance(value, onnx.AttributeProto) and value.t.data_type in kinds:
            wide = numpy_helper.from_array(numpy_helper.to_array(value.t).astype(np.float32))
            node.attrs[name] = onnx.helper.make_attribute(name, wide)
