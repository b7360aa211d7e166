"""Mending the form of a model's own Q/DQ nodes, where that changes no value and no scale.

For every target:

- onnxruntime's own Q and DQ become the standard ops.
- What was left to a default is written out.
- A Transpose after a weight's DQ goes into the weight.

For a target that needs symmetric scales:

- An int32 bias behind a DQ becomes a float constant.
- uint8 with the zero point 128 becomes int8 with 0.
- A weight that is stored as int8 becomes floats before a Q, if weights are to be written as pairs.
"""

import numpy as np
import onnx
from onnx import helper

from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.graph.layers import QUANTIZER_OPS
from onnxq.graph.quantizers import dequantized_weight, quantizer_of, unquantized
from onnxq.numerics.scale import UNSIGNED_OFFSET
from onnxq.passes.emit import store_as_pair
from onnxq.targets.base import Target


def normalize_quantizers(model: Model, target: Target, weights: str | None) -> None:
    """Bring a model's own Q/DQ nodes into the form that the target takes. `weights` is the setting of that name."""
    for node in model.nodes():
        if node.op in QUANTIZER_OPS and node.domain == "com.microsoft":
            node.domain = ""
        if node.kind in QUANTIZER_OPS and node.constant(1) is not None and not node.attrs.get("block_size"):
            _write_out_defaults(model, node)
    for node in model.nodes():
        if node.kind == "Transpose":
            _fold_transpose_into_weight(model, node)
    model.tidy()
    if target.needs_symmetric_scales:
        _make_symmetric(model, weights_as_pairs=weights == "pair")


def _write_out_defaults(model: Model, node: Node) -> None:
    """Give a Q or a DQ its zero point and its axis, and make a lone scale a scalar."""
    scale = node.inputs[1].values
    if node.input(2) is None:
        _add_zero_point(model, node)
    shape = () if scale.size == 1 else scale.shape
    for index in (1, 2):
        values = node.constant(index)
        if values is None or values.shape == shape or values.size not in (1, scale.size):
            continue
        if values.size == 1:
            values = values.reshape(())
        model.set_constant(node, index, np.full(shape, values))
    if shape:
        node.attrs.setdefault("axis", 1)


def _add_zero_point(model: Model, node: Node) -> None:
    """Add zeros in the type of the levels, where that is known."""
    if node.op == "DequantizeLinear":
        dtype = node.inputs[0].dtype
    else:
        dtype = helper.tensor_dtype_to_np_dtype(node.attrs.pop("output_dtype", onnx.TensorProto.UINT8))
    if dtype is not None:
        model.set_constant(node, 2, np.zeros(node.inputs[1].values.shape, dtype), "zero_point")


def _fold_transpose_into_weight(model: Model, transpose: Node) -> None:
    """PyTorch exports a quantized Linear as weight, Q, DQ, Transpose, which TensorRT does not fuse."""
    dequantizer = transpose.inputs[0].producer
    if dequantizer is None or dequantizer.kind != "DequantizeLinear" or dequantizer.attrs.get("block_size"):
        return
    weight = unquantized(dequantizer)
    quantizer = quantizer_of(dequantizer)
    has_ops_within_pair = quantizer is not None and dequantizer.inputs[0].producer is not quantizer
    if not isinstance(weight, Constant) or has_ops_within_pair:
        return

    axes = list(transpose.attrs.get("perm", reversed(range(weight.values.ndim))))
    result = transpose.outputs[0]
    transpose.detach()

    def add_transposed_copy(node: Node, operand: Tensor, output: Tensor) -> Tensor:
        attrs = dict(node.attrs)
        if node.inputs[1].rank:  # a scale for each channel
            attrs["axis"] = axes.index(attrs["axis"] % len(axes))
        return model.add(transpose.graph, node.op, [operand, *node.inputs[1:]], output, **attrs)

    tensor: Tensor = model.constant(f"{weight.name}_transposed", weight.values.transpose(axes))
    if quantizer is not None:
        levels = quantizer.outputs[0]
        tensor = add_transposed_copy(quantizer, tensor, model.variable(f"{levels.name}_transposed", levels.dtype))
    add_transposed_copy(dequantizer, tensor, result)


def _make_symmetric(model: Model, *, weights_as_pairs: bool) -> None:
    dequantizers = [node for node in model.nodes() if node.kind == "DequantizeLinear" and node.constant(2) is not None]
    for node in dequantizers:
        stored = node.constant(0)
        if stored is not None and stored.dtype == np.int32 and not node.outputs[0].is_output:
            bias = model.constant(f"{node.inputs[0].name}_float", dequantized_weight(node))
            redirect(node.outputs[0], bias)
            continue
        _make_signed(model, node)
        if stored is not None and weights_as_pairs and node.inputs[0].dtype == np.int8:
            store_as_pair(model, node, dequantized_weight(node))
    model.tidy()


def _make_signed(model: Model, dequantizer: Node) -> None:
    """Turn uint8 levels with the zero point 128 into int8 with 0, if all that makes and reads them can follow."""
    if not _is_centred_uint8(dequantizer):
        return
    levels = dequantizer.inputs[0]
    if isinstance(levels, Constant):
        signed = (levels.values ^ UNSIGNED_OFFSET).view(np.int8)  # flipping the top bit subtracts 128
        model.set_constant(dequantizer, 0, signed)
        changed = [dequantizer]
    elif levels.producer is not None and not levels.is_output:
        changed = [levels.producer, *levels.readers]
        if not all(node.kind in QUANTIZER_OPS and _is_centred_uint8(node) for node in changed):
            return
        levels.dtype = np.dtype(np.int8)
    else:
        return
    for node in changed:
        model.set_constant(node, 2, np.zeros(node.inputs[2].values.shape, np.int8))


def _is_centred_uint8(node: Node) -> bool:
    zero_point = node.constant(2)
    return zero_point is not None and zero_point.dtype == np.uint8 and bool((zero_point == UNSIGNED_OFFSET).all())
