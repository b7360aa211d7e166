"""Turning a model that is already FP16 into FP32 inside, so that calibration sees no overflow."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnxq.graph.from_proto import copy_without
from onnxq.graph.ir import FLOAT16, FLOAT32, Constant, Model, Node, Tensor, redirect

_HALF, _FULL = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def widen_half_precision(model: Model) -> None:
    """Make FP16 tensors FP32, in place. The inputs and outputs of the model and of custom ops keep their types."""
    halves = {x for x in model.tensors().values() if x.dtype == FLOAT16 and getattr(x, "sparse", None) is None}
    if not halves:
        return
    nodes, fixed = model.nodes(), {*model.graph.inputs, *model.graph.outputs}
    for node in nodes:
        if node.domain:
            fixed.update(node.outputs)
        else:
            _widen_attributes(node)
    for tensor in [tensor for tensor in model.tensors().values() if tensor in halves]:
        custom_readers = [(node, list(node.inputs)) for node in dict.fromkeys(tensor.outputs) if node.domain]
        if isinstance(tensor, Constant):
            name = model.names.fresh(tensor.name) if custom_readers else tensor.name
            redirect(tensor, Constant(name, tensor.values.astype(np.float32)))
        elif tensor in fixed or custom_readers:
            _widen_around(model, tensor)
        else:
            _retype(tensor)
        for node, inputs in custom_readers:
            for index in (index for index, old in enumerate(inputs) if old is tensor):
                node.set_input(index, tensor)
    model.tidy()


def _widen_around(model: Model, tensor: Tensor) -> None:
    """Leave `tensor` in FP16, with a Cast between it and the standard ops on either side."""
    wide, producer = model.variable(f"{tensor.name}_fp32", FLOAT32, tensor.shape), tensor.producer
    redirect(tensor, wide)
    if producer is None or producer.domain:
        model.add(model.graph if producer is None else producer.graph, "Cast", [tensor], wide, to=_FULL)
    else:
        producer.outputs[list(producer.outputs).index(tensor)] = wide
        model.add(producer.graph, "Cast", [wide], tensor, to=_HALF)


def _retype(tensor: Tensor) -> None:
    tensor.dtype = FLOAT32
    if tensor.declared is not None:
        tensor.declared = copy_without(tensor.declared)
        tensor.declared.type.tensor_type.elem_type = _FULL


def _widen_attributes(node: Node) -> None:
    for name, value in node.attrs.items():
        if name in ("to", "dtype") and value == _HALF:
            node.attrs[name] = _FULL
        elif isinstance(value, onnx.AttributeProto) and value.t.data_type == _HALF:
            wide = numpy_helper.from_array(numpy_helper.to_array(value.t).astype(np.float32))
            node.attrs[name] = onnx.helper.make_attribute(name, wide)
