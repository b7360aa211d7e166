"""Keeping a default onnxruntime session from the rewrites that would change a model's results.

Where an op stands between a DQ and a Q, onnxruntime makes it an integer op, and quantizes whatever it still holds in
float. A barrier after the op hides the Q. It is a Sum of one input: onnxruntime would remove an Identity first, and
TensorRT's parser reads such a Sum as an Identity. It changes no value.

A barrier goes after:

- a layer with a quantized input and a float weight, as onnxruntime would round that weight with one scale in all;
- a quantized layer whose float bias would overflow as int32;
- an FP16 Concat, as its integer form takes no FP16 scale;
- a ReLU or a Clip before an FP8 Q, as onnxruntime would drop it;
- an op through which onnxruntime would copy a pair to a tensor that a body reads.
"""

from collections.abc import Container

import numpy as np

from onnxq.graph.body_constants import body_constants, is_blocked_in_body
from onnxq.graph.ir import FLOAT16, Constant, Model, Node, Tensor, upstream_of
from onnxq.graph.layers import COMMUTING_OPS, LAYER_OPS
from onnxq.graph.linear import bias_add
from onnxq.graph.quantizers import quantizer_encoding
from onnxq.numerics import half
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS
from onnxq.passes.rewiring import remove_keeping_output

_ACTIVATIONS = ("Relu", "Clip")
_CARRYING_OPS = (*COMMUTING_OPS, "Slice")
"""onnxruntime copies a pair to the other side of these."""
_MOST_INT32_STEPS = INT32_BIAS.high / 2  # the products are added to the bias, also in int32


def add_barriers(model: Model) -> None:
    """Put a barrier after each op that onnxruntime would turn into a wrong or invalid one, in place."""
    _keep_blocks_from_fusing(model)
    nodes = model.nodes()
    tensors = []
    for node in nodes:
        end = _end_of_bad_fusion(node)
        if end is not None and _is_quantized_next(end):
            tensors.append(end)
    for node in nodes:
        if _is_dropped_before_fp8(node) or _carries_pair_into_body(node):
            tensors.append(node.outputs[0])
    for tensor in dict.fromkeys(tensors):
        add_barrier(model, tensor)
    if tensors:
        model.tidy()


def add_barrier(model: Model, tensor: Tensor) -> Tensor:
    """Put a barrier between a tensor and its producer, and return the barrier's input.

    The tensor keeps its name and its readers, so tables and comparisons still find it.
    """
    producer = tensor.inputs[0]
    before = model.variable(f"{tensor.name}_before_barrier", tensor.dtype, tensor.shape)
    producer.outputs[0] = before
    model.add(producer.graph, "Sum", [before], tensor)
    return before


def remove_barriers(model: Model) -> None:
    """Take the barriers out, in place."""
    barriers = [node for node in model.nodes() if node.kind == "Sum" and len(node.inputs) == 1]
    for barrier in barriers:
        before = barrier.inputs[0]
        producer = before.producer
        if producer is not None and producer.graph is barrier.graph and before.only_reader is barrier:
            remove_keeping_output(barrier, before)
    if barriers:
        model.tidy()


def _keep_blocks_from_fusing(model: Model) -> None:
    """Where a DQ in a body reads INT4 blocks from the main graph, count its axis from the end.

    onnxruntime fuses only a DQ whose axis is written as 0. A barrier would not do here: a Sum between the DQ and its
    product would also keep TensorRT from seeing that the product is INT4.
    """
    held_by_bodies = body_constants(model)
    for node in filter(is_blocked_in_body, model.nodes()):
        reads_main_graph = any(tensor.name and tensor not in held_by_bodies for tensor in node.inputs)
        if node.attrs.get("axis") == 0 and reads_main_graph:
            node.attrs["axis"] = -node.inputs[0].values.ndim


def _end_of_bad_fusion(node: Node) -> Tensor | None:
    """If the integer op that onnxruntime would make from this node on is wrong, that op's output."""
    if node.kind in LAYER_OPS:
        return _end_of_bad_layer(node)
    is_half_concat = node.kind == "Concat" and node.outputs[0].dtype == FLOAT16
    if is_half_concat and all(_scale_of(tensor) is not None for tensor in node.inputs):
        return _fused_output(node)
    return None


def _end_of_bad_layer(layer: Node) -> Tensor | None:
    input_scale = _scale_of(layer.inputs[0])
    if input_scale is None:
        return None
    if layer.op == "MatMul":  # only with the Add of a bias does it become a Gemm
        last = bias_add(layer)
        if last is None:
            return None
        bias: Array | None = last.other_input(layer.outputs[0]).values
    else:
        last = layer
        bias = layer.constant(2)

    weight = layer.inputs[1]
    if isinstance(weight, Constant):  # it is to stay float, and onnxruntime would quantize it unless it is FP16
        return None if weight.dtype == FLOAT16 else _fused_output(last, folds_constants=True)
    weight_scale = _scale_of(weight)
    if bias is not None and weight_scale is not None and _bias_overflows(bias, input_scale, weight_scale):
        return _fused_output(last)
    return None


def _is_dropped_before_fp8(node: Node) -> bool:
    """Whether onnxruntime would drop a ReLU or a Clip, as if the FP8 Q after it cut at zero.

    The CPU computes in FP32. So it removes the Casts on the way to an FP32 Q, and adds one that hides an FP16 Q.
    """
    if node.kind not in _ACTIVATIONS:
        return False
    quantizers = _next_quantizers(node.outputs[0], (*_CARRYING_OPS, *_ACTIVATIONS, "Cast"))
    return any(
        quantizer_encoding(quantizer).has_float_levels and quantizer.inputs[1].dtype != FLOAT16
        for quantizer in quantizers
    )


def _carries_pair_into_body(node: Node) -> bool:
    """Whether onnxruntime would copy a pair to a tensor that a body reads, which aborts the process."""
    if node.kind not in _CARRYING_OPS or _scale_of(node.inputs[0]) is None:
        return False
    return any(reader.graph is not node.graph for reader in node.outputs[0].outputs)


def _bias_overflows(bias: Array, input_scale: Array, weight_scale: Array) -> bool:
    """Whether a bias has too many steps. onnxruntime counts them in the bias's own type, and stores them as int32."""
    if input_scale.size != 1 or weight_scale.size not in (1, bias.size):
        return False
    bias_scale = input_scale.item() * weight_scale.reshape(-1).astype(np.float64)
    # Whether the product is rounded to the bias's type depends on the kernels that the CPU has.
    bias_scale = np.minimum(bias_scale, bias_scale.astype(bias.dtype))
    most_steps = half.LARGEST if bias.dtype == FLOAT16 else _MOST_INT32_STEPS
    return bool((np.abs(bias.reshape(-1)) > most_steps * bias_scale).any())


def _scale_of(tensor: Tensor) -> Array | None:
    """The scale of the DQ that onnxruntime would find right before a tensor. It treats FP8 as it does integers."""
    node = upstream_of(tensor, _CARRYING_OPS).producer
    return node.constant(1) if node is not None and node.kind == "DequantizeLinear" else None


def _fused_output(node: Node, *, folds_constants: bool = False) -> Tensor:
    """A node's output after its activation. With `folds_constants`, also after the factors and shifts that follow."""
    tensor = node.outputs[0]
    while len(tensor.readers) == 1:
        reader = tensor.readers[0]
        has_constant = reader.kind in ("Add", "Mul") and isinstance(reader.other_input(tensor), Constant)
        is_folded = folds_constants and (has_constant or reader.kind == "BatchNormalization")
        if not is_folded and reader.kind not in _ACTIVATIONS:
            break
        tensor = reader.outputs[0]
    return tensor


def _is_quantized_next(tensor: Tensor) -> bool:
    return bool(_next_quantizers(tensor, (*_CARRYING_OPS, *_ACTIVATIONS)))


def _next_quantizers(tensor: Tensor, passed: Container[str]) -> list[Node]:
    """The Qs that a tensor reaches through the `passed` ops. Empty if any of its paths ends at something else."""
    quantizers = []
    pending = [tensor]
    while pending:
        readers = pending.pop().readers
        if not readers:
            return []
        for node in readers:
            if node.kind == "QuantizeLinear":
                quantizers.append(node)
            elif node.kind in passed:
                pending.append(node.outputs[0])
            else:
                return []
    return quantizers
