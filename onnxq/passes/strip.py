"""Taking the Q/DQ nodes out of a model."""

import numpy as np

from onnxq.errors import Error
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.graph.layers import INTEGER_LAYERS, LAYER_OPS, QUANTIZER_OPS, as_layer, layers_of
from onnxq.graph.linear import add_bias, channel_counts, is_linear_map
from onnxq.graph.per_token import remove_row_scales
from onnxq.graph.quantizers import dequantized_weight, quantizer_of
from onnxq.graph.rotation import remove_rotations
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.barriers import remove_barriers
from onnxq.passes.prepare.constants import fold_constants, remove_no_ops
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.storage.metadata import recorded_corrections, remove_metadata

_BEFORE_RELU = (*LAYER_OPS, "Add", "Sub", "Mul", "BatchNormalization", "InstanceNormalization")
_RELU6 = 6


def strip_quantizers(source: Model) -> Model:
    """A copy without Q/DQ nodes, in FP32. Per-token scales and rotations go too, but integer weights stay rounded."""
    model = inline_local_functions(source.copy())
    remove_barriers(model)
    infer_shapes(model)
    widen_half_precision(model)
    fold_constants(model)
    pairs = [(node, quantizer_of(node)) for node in model.nodes() if node.op == "DequantizeLinear"]
    for node, first in pairs:
        if isinstance(node.inputs[0], Constant) and node.constant(1) is not None:
            _replace(model, node, model.constant(node.inputs[0].name + "_float", dequantized_weight(node)))
        elif first is not None:
            _replace(model, node, _bypass(model, first, node))
    model.tidy()
    if left := next((node for node in model.nodes() if node.op in (*QUANTIZER_OPS, *INTEGER_LAYERS)), None):
        raise Error(
            f"{model.label}: {left.op} node {left.name!r} is no part of a Q/DQ pair or of a weight, so it has no "
            "float form. Expected a Q/DQ model with float inputs and outputs"
        )
    infer_shapes(model)
    remove_no_ops(model)
    _undo_corrections(model)
    remove_row_scales(model, layers_of(model))
    remove_rotations(model, layers_of(model))
    remove_metadata(model)
    return model


def _undo_corrections(model: Model) -> None:
    """Take out of the biases what offset the Q nodes' mean rounding error. Without them, it is an error itself."""
    nodes = model.nodes_by_name()
    for name, shift in recorded_corrections(model).items():
        if name in nodes and nodes[name].kind in LAYER_OPS:  # another tool may have edited the model since
            layer = as_layer(nodes[name])
            if is_linear_map(layer) and channel_counts(layer)[1] == shift.size:
                add_bias(model, layer, -shift)
    model.tidy()


def _bypass(model: Model, first: Node, last: Node) -> Tensor:
    """The pair's input, after whatever only arranges the integers between the two."""
    tensor, point = first.inputs[0], first.constant(2)
    maker = tensor.producer
    # onnxruntime's quantizer drops the ReLU or ReLU6 before a Q that cuts at zero.
    cuts_at_zero = point is None or (point.dtype.kind in "iu" and (point == np.iinfo(point.dtype).min).all())
    if cuts_at_zero and maker is not None and maker.kind in _BEFORE_RELU:
        tensor = model.add(first.graph, "Relu", [tensor], f"{tensor.name}_relu")
        if (step := first.constant(1)) is not None and np.allclose(255 * step, _RELU6, 1e-4):
            tensor = model.add(first.graph, "Min", [tensor, np.array(_RELU6, np.float32)], f"{tensor.name}6")
    between, node = [], last.inputs[0].producer
    while node is not None and node is not first:
        between.append(node)
        node = node.inputs[0].producer
    for node in (node for node in reversed(between) if node.kind not in ("Clip", "Cast")):
        operands = node.inputs[1:2] if node.kind == "Pad" else node.inputs[1:]
        tensor = model.add(node.graph, node.op, [tensor, *operands], f"{node.outputs[0].name}_float", **node.attrs)
    return tensor


def _replace(model: Model, dequantizer: Node, values: Tensor) -> None:
    result = dequantizer.outputs[0]
    dequantizer.detach()
    if result.is_output:
        model.add(dequantizer.graph, "Identity", [values], result)
    else:
        redirect(result, values)
