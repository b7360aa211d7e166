"""Taking the Q/DQ nodes out of a model.

- A DQ of stored integers becomes a float constant, which stays rounded.
- A Q/DQ pair is bypassed. A ReLU that another quantizer merged into the Q is put back.
- What onnxq added for the quantizers' sake goes too: barriers, bias corrections, per-token scales and rotations.
"""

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
from onnxq.passes.prepare.constants import fold_constants
from onnxq.passes.prepare.no_ops import remove_no_ops
from onnxq.passes.prepare.widen import widen_half_precision
from onnxq.storage.metadata import recorded_corrections, remove_metadata

_BEFORE_RELU = (*LAYER_OPS, "Add", "Sub", "Mul", "BatchNormalization", "InstanceNormalization")
_RELU6 = 6
_UINT8_STEPS = 255


def strip_quantizers(source: Model) -> Model:
    """An FP32 copy of the model without Q/DQ nodes."""
    model = inline_local_functions(source.copy())
    remove_barriers(model)
    infer_shapes(model)
    widen_half_precision(model)
    fold_constants(model)
    _remove_quantizers(model)
    _require_float(model)
    infer_shapes(model)
    remove_no_ops(model)
    _undo_corrections(model)
    remove_row_scales(model, layers_of(model))
    remove_rotations(model, layers_of(model))
    remove_metadata(model)
    return model


def _remove_quantizers(model: Model) -> None:
    quantizers = {node: quantizer_of(node) for node in model.nodes() if node.op == "DequantizeLinear"}
    for dequantizer, quantizer in quantizers.items():
        levels = dequantizer.inputs[0]
        if isinstance(levels, Constant) and dequantizer.constant(1) is not None:
            weight = model.constant(f"{levels.name}_float", dequantized_weight(dequantizer))
            _replace(model, dequantizer, weight)
        elif quantizer is not None:
            _replace(model, dequantizer, _bypass(model, quantizer, dequantizer))
    model.tidy()


def _require_float(model: Model) -> None:
    for node in model.nodes():
        if node.op in (*QUANTIZER_OPS, *INTEGER_LAYERS):
            raise Error(
                f"{model.label}: {node.op} node {node.name!r} is no part of a Q/DQ pair or of a weight, so it has no "
                "float form. Expected a Q/DQ model with float inputs and outputs"
            )


def _undo_corrections(model: Model) -> None:
    """Take back the bias corrections for the Q nodes' rounding. Without the Q nodes, each is an error itself."""
    nodes = model.nodes_by_name()
    for name, shift in recorded_corrections(model).items():
        if name not in nodes or nodes[name].kind not in LAYER_OPS:  # another tool may have edited the model since
            continue
        layer = as_layer(nodes[name])
        if not is_linear_map(layer):
            continue
        _, output_channels = channel_counts(layer)
        if output_channels == shift.size:
            add_bias(model, layer, -shift)
    model.tidy()


def _bypass(model: Model, quantizer: Node, dequantizer: Node) -> Tensor:
    """What a pair would give if it did not round: its input, after float copies of the ops between the Q and the DQ."""
    tensor = _input_with_relu(model, quantizer)
    for node in _nodes_between(quantizer, dequantizer):
        if node.kind in ("Clip", "Cast"):  # on levels, these are part of the rounding
            continue
        # A Pad's value is the zero point, which as a float is the default 0.
        operands = node.inputs[1:2] if node.kind == "Pad" else node.inputs[1:]
        tensor = model.add(node.graph, node.op, [tensor, *operands], f"{node.outputs[0].name}_float", **node.attrs)
    return tensor


def _input_with_relu(model: Model, quantizer: Node) -> Tensor:
    """A Q's input. onnxruntime's quantizer drops the ReLU or ReLU6 before a Q that cuts at zero, so add it again."""
    tensor = quantizer.inputs[0]
    producer = tensor.producer
    if producer is None or producer.kind not in _BEFORE_RELU or not _cuts_at_zero(quantizer):
        return tensor
    tensor = model.add(quantizer.graph, "Relu", [tensor], f"{tensor.name}_relu")
    step = quantizer.constant(1)
    if step is not None and np.allclose(_UINT8_STEPS * step, _RELU6, rtol=1e-4):
        tensor = model.add(quantizer.graph, "Min", [tensor, np.array(_RELU6, np.float32)], f"{tensor.name}6")
    return tensor


def _cuts_at_zero(quantizer: Node) -> bool:
    """Whether a Q's lowest level stands for zero."""
    zero_point = quantizer.constant(2)
    if zero_point is None:  # the default is 0 in uint8
        return True
    return zero_point.dtype.kind in "iu" and bool((zero_point == np.iinfo(zero_point.dtype).min).all())


def _nodes_between(quantizer: Node, dequantizer: Node) -> list[Node]:
    """The nodes that the levels pass through, in order."""
    between: list[Node] = []
    node = dequantizer.inputs[0].producer
    while node is not None and node is not quantizer:
        between.insert(0, node)
        node = node.inputs[0].producer
    return between


def _replace(model: Model, dequantizer: Node, values: Tensor) -> None:
    result = dequantizer.outputs[0]
    dequantizer.detach()
    if result.is_output:
        model.add(dequantizer.graph, "Identity", [values], result)
    else:
        redirect(result, values)
