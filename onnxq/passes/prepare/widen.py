"""Turning a model that is FP16 or BF16 into FP32 inside, so that calibration sees no overflow.

- A constant gets FP32 values, and an inner tensor becomes FP32.
- The model's inputs and outputs keep their types, with a Cast beside each. So do those of a custom op.
- onnxruntime cannot be fed BF16, so `without_bfloat16` widens such inputs and outputs too. The result gets them back
  from `restore_bfloat16_interface`.
"""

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
from onnxq.passes.rewiring import replace_output

_FULL = onnx.TensorProto.FLOAT
BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def widen_half_precision(model: Model, dtypes: Sequence[np.dtype[Any]] = (FLOAT16, BFLOAT16)) -> None:
    """Make these types FP32, in place. The inputs and outputs of the model and of custom ops keep their types."""
    narrow = {tensor for tensor in model.tensors().values() if _has_type(tensor, dtypes)}
    if not narrow:
        return
    nodes = model.nodes()
    custom = {node for node in nodes if node.domain} - set(fused_nodes(model))
    keeping_type = {*model.graph.inputs, *model.graph.outputs}
    onnx_types = [onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes]
    for node in nodes:
        if node in custom:
            keeping_type.update(node.outputs)
        else:
            _widen_attributes(node, onnx_types)
    for tensor in model.tensors().values():
        if tensor in narrow:
            _widen_tensor(model, tensor, custom, keeps_type=tensor in keeping_type)
    model.tidy()


def _has_type(tensor: Tensor, dtypes: Sequence[np.dtype[Any]]) -> bool:
    """Whether a tensor has one of these types. A sparse initializer is left as it is."""
    is_sparse = not isinstance(tensor, Constant) and tensor.sparse is not None
    return not is_sparse and any(tensor.dtype == dtype for dtype in dtypes)


def _widen_tensor(model: Model, tensor: Tensor, custom: Container[Node], *, keeps_type: bool) -> None:
    """Have the standard ops read a tensor as FP32. The `custom` ones go on reading it as it is."""
    custom_reads = []
    for node in dict.fromkeys(tensor.outputs):
        if node in custom:
            custom_reads += [(node, index) for index, operand in enumerate(node.inputs) if operand is tensor]

    if isinstance(tensor, Constant):
        name = model.names.fresh(tensor.name) if custom_reads else tensor.name
        redirect(tensor, Constant(name, tensor.values.astype(np.float32)))
    elif keeps_type or custom_reads:
        _widen_around(model, tensor, custom)
    else:
        _retype(tensor)
    for node, index in custom_reads:
        node.set_input(index, tensor)


def without_bfloat16(source: Model) -> Model:
    """The model itself, or an FP32 copy if it has BF16, which onnxruntime can neither compute in nor be fed."""
    if not _has_bfloat16(source):
        return source
    model = inline_local_functions(source.copy())
    infer_shapes(model)
    for tensor in (*model.graph.inputs, *model.graph.outputs):
        if tensor.dtype == BFLOAT16:
            _retype(tensor)
    for node in model.nodes():
        if not node.domain:
            _widen_attributes(node, [onnx.TensorProto.BFLOAT16])
    widen_half_precision(model, [BFLOAT16])
    return model


def _has_bfloat16(model: Model) -> bool:
    cast_types = [node.attrs.get("to") for node in model.nodes() if node.kind == "Cast"]
    if onnx.TensorProto.BFLOAT16 in cast_types:
        return True
    return any(tensor.dtype == BFLOAT16 for tensor in model.tensors().values())


def restore_bfloat16_interface(model: Model, source: Model) -> None:
    """Give the inputs and outputs that are BF16 in the source that type again, in place."""
    tensors = model.tensors()
    for original in (*source.graph.inputs, *source.graph.outputs):
        if original.dtype != BFLOAT16:
            continue
        tensor = tensors[original.name]
        if tensor.dtype != BFLOAT16:
            tensor.dtype = BFLOAT16
            tensor.declared = original.declared
            _widen_around(model, tensor, custom=())
    shield_recurrent_ops(model)
    model.tidy()


def _widen_around(model: Model, tensor: Tensor, custom: Container[Node]) -> None:
    """Leave `tensor` in its type, with a Cast between it and the standard ops on either side."""
    wide = model.variable(f"{tensor.name}_fp32", FLOAT32, tensor.shape)
    redirect(tensor, wide)
    producer = tensor.producer
    if producer is None:
        model.add(model.graph, "Cast", [tensor], wide, to=_FULL)
    elif producer in custom:
        model.add(producer.graph, "Cast", [tensor], wide, to=_FULL)
    else:
        replace_output(producer, tensor, wide)
        own_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        model.add(producer.graph, "Cast", [wide], tensor, to=own_type)


def _retype(tensor: Tensor) -> None:
    tensor.dtype = FLOAT32
    if tensor.declared is not None:
        tensor.declared = copy_without(tensor.declared)
        tensor.declared.type.tensor_type.elem_type = _FULL


def _widen_attributes(node: Node, onnx_types: Sequence[int]) -> None:
    """Widen the attributes that name one of these types, or hold a tensor of one."""
    for name, value in node.attrs.items():
        if name in ("to", "dtype") and value in onnx_types:
            node.attrs[name] = _FULL
        elif isinstance(value, onnx.AttributeProto) and value.t.data_type in onnx_types:
            wide = numpy_helper.to_array(value.t).astype(np.float32)
            node.attrs[name] = onnx.helper.make_attribute(name, numpy_helper.from_array(wide))
