"""Computing ahead what needs no input, so that a weight behind a Cast or a Transpose is a plain constant."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxq.errors import Error
from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.graph.layers import LAYER_OPS, QUANTIZER_OPS, RANDOM_OPS
from onnxq.numerics.arrays import Array
from onnxq.runtime.session import Runtime

_NEVER_FOLDED = (*RANDOM_OPS, *QUANTIZER_OPS, "Dropout", "Constant")
_FREE_GROWTH_BYTES = 1 << 16
_PLAIN_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def fold_constants(model: Model) -> None:
    """Replace what is computed from constants alone with its values."""
    for node in model.nodes():
        if (values := _wrapped_value(node)) is not None:
            _replace(node.outputs[0], values)
    model.tidy()

    # The value is the size of the constants that a tensor is made from.
    foldable: dict[Tensor, int] = {}
    nodes = []
    for node in model.nodes():
        sources = [tensor for tensor in node.inputs if tensor.name]
        known = all(isinstance(tensor, Constant) or tensor in foldable for tensor in sources)
        if sources and known and not (node.domain or node.bodies or node.op in _NEVER_FOLDED):
            size = sum(tensor.values.nbytes if isinstance(tensor, Constant) else foldable[tensor] for tensor in sources)
            foldable.update((tensor, size) for tensor in node.outputs if tensor.name)
            nodes.append(node)
    inside = set(nodes)
    wanted = [tensor for tensor in foldable if not tensor.is_output and not inside.issuperset(tensor.outputs)]
    for tensor, values in _evaluate(model, nodes, wanted).items():
        is_weight = any(reader.kind in LAYER_OPS for reader in tensor.outputs)
        # A large Expand or ConstantOfShape is smaller as a node.
        if isinstance(values, np.ndarray) and (is_weight or values.nbytes <= 2 * foldable[tensor] + _FREE_GROWTH_BYTES):
            _replace(tensor, values)
    model.tidy()


def remove_no_ops(model: Model) -> None:
    """Remove Identity, a Cast to the same type and Dropout at inference, which hide the patterns that fuse."""
    for node in model.nodes():
        if _does_nothing(node) and not node.outputs[0].is_output:
            redirect(node.outputs[0], node.inputs[0])
            node.detach()
    model.tidy()


def _does_nothing(node: Node) -> bool:
    if node.kind == "Cast":
        dtype = node.inputs[0].dtype
        return dtype is not None and helper.np_dtype_to_tensor_dtype(dtype) == node.attrs["to"]
    if node.kind == "Dropout":
        training = node.input(2) is not None and (node.constant(2) is None or node.inputs[2].values.any())
        return not training and not any(mask.outputs or mask.is_output for mask in node.outputs[1:])
    return node.kind == "Identity"


def _wrapped_value(node: Node) -> Array | None:
    """The usual wrappers of a weight, done in numpy, where they cost no copy of a large model."""
    values = node.constant(0)
    if values is None or not node.outputs or node.outputs[0].is_output:
        return None
    if node.kind == "Transpose":
        return values.transpose(node.attrs.get("perm"))
    if node.kind == "Cast" and node.attrs["to"] in _PLAIN_FLOATS and values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(helper.tensor_dtype_to_np_dtype(node.attrs["to"]), copy=False)
    return values if node.kind == "Identity" else None


def _replace(tensor: Tensor, values: Array) -> None:
    redirect(tensor, Constant(tensor.name, values))
    producer = tensor.producer
    if producer is not None and len(producer.outputs) > 1:  # it may live on for another output
        tensor.name += "_folded"


def _evaluate(model: Model, nodes: list[Node], wanted: list[Tensor]) -> dict[Tensor, Any]:
    if not wanted:
        return {}
    try:
        values = Runtime().open(model.subset(nodes, [], wanted), optimized=False).run({})
    except Error:
        return {}  # folding is only a convenience: running the whole model says what is wrong with it
    return {tensor: values[tensor.name] for tensor in wanted}
