"""Keeping a default onnxruntime session from the rewrites that would change a model's results.

Where an op stands between a DQ and a Q, onnxruntime makes it an integer op, and quantizes whatever it still holds in
float. A barrier after the op hides the Q. It is a Sum of one input: onnxruntime would remove an Identity first, and
TensorRT's parser reads such a Sum as an Identity. It changes no value.
"""

from collections.abc import Container

import numpy as np

from onnxq.graph.body_constants import body_constants, is_blocked_in_body
from onnxq.graph.ir import FLOAT16, Constant, Model, Node, Tensor, redirect, upstream_of
from onnxq.graph.layers import COMMUTING_OPS, LAYER_OPS
from onnxq.graph.linear import bias_add
from onnxq.graph.quantizers import quantizer_format
from onnxq.numerics import half
from onnxq.numerics.arrays import Array
from onnxq.numerics.integer_format import INT32_BIAS

_ACTIVATIONS = ("Relu", "Clip")
_CARRYING_OPS = (*COMMUTING_OPS, "Slice")
"""onnxruntime copies a pair to the other side of these."""
_MOST_INT32_STEPS = INT32_BIAS.high / 2  # the products are added to the bias, also in int32


def add_barriers(model: Model) -> None:
    """Put a barrier after each op that onnxruntime would turn into a wrong or invalid one, in place."""
    _keep_from_fusing(model)
    nodes = model.nodes()
    ends = [end for end in map(_end_at_risk, nodes) if end is not None and _is_quantized_next(end)]
    ends += [node.outputs[0] for node in nodes if _is_dropped_before_fp8(node) or _carries_pair_into_body(node)]
    for tensor in dict.fromkeys(ends):
        add_barrier(model, tensor)
    if ends:
        model.tidy()


def add_barrier(model: Model, tensor: Tensor) -> Tensor:
    """Have a barrier make a tensor, so that tables and comparisons still find it by name. Its input is returned."""
    producer = tensor.inputs[0]
    before = producer.outputs[0] = model.variable(f"{tensor.name}_before_barrier", tensor.dtype, tensor.shape)
    model.add(producer.graph, "Sum", [before], tensor)
    return before


def remove_barriers(model: Model) -> None:
    """Take the barriers out, in place."""
    barriers = [node for node in model.nodes() if node.kind == "Sum" and len(node.inputs) == 1]
    for node in barriers:
        before, after, producer = node.inputs[0], node.outputs[0], node.inputs[0].producer
        if producer is not None and producer.graph is node.graph and before.only_reader is node:
            node.detach()
            redirect(before, after)
            producer.outputs[list(producer.outputs).index(before)] = after
    if barriers:
        model.tidy()


def _keep_from_fusing(model: Model) -> None:
    """Count the axis from the end where a body reads blocks from the main graph, as onnxruntime fuses only axis 0.

    A Sum between the DQ and its product would also keep TensorRT from seeing that the product is INT4.
    """
    held = body_constants(model)
    for node in filter(is_blocked_in_body, model.nodes()):
        if node.attrs.get("axis") == 0 and not all(tensor in held for tensor in node.inputs if tensor.name):
            node.attrs["axis"] = -node.inputs[0].values.ndim


def _end_at_risk(node: Node) -> Tensor | None:
    """The last tensor of the group that starts at a node, if the group would go wrong before a Q."""
    if node.kind == "Concat":  # it becomes a QLinearConcat, which takes no FP16 scale
        is_at_risk = node.outputs[0].dtype == FLOAT16 and all(_scale_of(tensor) is not None for tensor in node.inputs)
        return _after_fusion(node) if is_at_risk else None
    if node.kind not in LAYER_OPS or (data_scale := _scale_of(node.inputs[0])) is None:
        return None
    last, bias = node, node.constant(2)
    if node.op == "MatMul":  # only with the Add of a bias does it become a Gemm
        if (add := bias_add(node)) is None:
            return None
        last, bias = add, add.other_input(node.outputs[0]).values
    if isinstance(node.inputs[1], Constant):  # a weight that was to stay float would be rounded with one scale in all
        return _after_fusion(last, folds_constants=True) if node.inputs[1].dtype != FLOAT16 else None
    if bias is None or (weight_scale := _scale_of(node.inputs[1])) is None:
        return None
    return _after_fusion(last) if _bias_overflows(bias, data_scale, weight_scale) else None


def _is_dropped_before_fp8(node: Node) -> bool:
    """Whether onnxruntime would drop a ReLU or a Clip, as if the FP8 Q after it cut at zero.

    The CPU computes in FP32, so the Casts on the way to an FP32 Q go, and an FP16 Q gets a Cast that hides it.
    """
    if node.kind not in _ACTIVATIONS:
        return False
    quantizers = _next_quantizers(node.outputs[0], (*_CARRYING_OPS, *_ACTIVATIONS, "Cast"))
    return any(quantizer_format(x) == "fp8" and x.inputs[1].dtype != FLOAT16 for x in quantizers)


def _carries_pair_into_body(node: Node) -> bool:
    """Whether onnxruntime would copy a pair to a tensor that a body reads, which aborts the process."""
    if node.kind not in _CARRYING_OPS or _scale_of(node.inputs[0]) is None:
        return False
    return any(reader.graph is not node.graph for reader in node.outputs[0].outputs)


def _bias_overflows(bias: Array, data_scale: Array, weight_scale: Array) -> bool:
    """Whether a bias has too many steps. onnxruntime counts them in the bias's own type, and stores them as int32."""
    if data_scale.size != 1 or weight_scale.size not in (1, bias.size):
        return False
    steps = data_scale.item() * weight_scale.reshape(-1).astype(np.float64)
    # Whether the product is rounded to the bias's type depends on the kernels that the CPU has.
    steps = np.minimum(steps, steps.astype(bias.dtype))
    most = half.LARGEST if bias.dtype == FLOAT16 else _MOST_INT32_STEPS
    return bool((np.abs(bias.reshape(-1)) > most * steps).any())


def _scale_of(tensor: Tensor) -> Array | None:
    """The scale of the DQ that onnxruntime would find right before a tensor. It treats FP8 as it does integers."""
    node = upstream_of(tensor, _CARRYING_OPS).producer
    return node.constant(1) if node is not None and node.kind == "DequantizeLinear" else None


def _after_fusion(node: Node, folds_constants: bool = False) -> Tensor:
    """A node's output after its activation. A float weight also takes in the factors and shifts that follow it."""
    tensor = node.outputs[0]
    while len(readers := tensor.readers) == 1:
        reader = readers[0]
        is_affine = reader.kind in ("Add", "Mul") and isinstance(reader.other_input(tensor), Constant)
        folds = folds_constants and (is_affine or reader.kind == "BatchNormalization")
        if not folds and reader.kind not in _ACTIVATIONS:
            break
        tensor = reader.outputs[0]
    return tensor


def _is_quantized_next(tensor: Tensor) -> bool:
    return bool(_next_quantizers(tensor, (*_CARRYING_OPS, *_ACTIVATIONS)))


def _next_quantizers(tensor: Tensor, passed: Container[str]) -> list[Node]:
    """The Qs that onnxruntime could move through these ops and merge into a tensor's only reader, if all can be."""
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
