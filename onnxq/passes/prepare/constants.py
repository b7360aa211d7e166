"""Computing ahead what needs no input, so that a weight behind a Cast or a Transpose is a plain constant.

- A Transpose, a float Cast or an Identity of a constant is done in numpy, which needs no copy of a large model.
- Every other node that reads only constants is run by onnxruntime, all in one session.
- Random ops, Q/DQ nodes, custom ops and control flow are never folded. Nor is a result that is much larger than what
  it is made from, unless it is a layer's weight.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxq.errors import Error
from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.graph.layers import LAYER_OPS, QUANTIZER_OPS, RANDOM_OPS
from onnxq.numerics.arrays import Array
from onnxq.runtime.ort_backends import Runtime

_NEVER_FOLDED = (*RANDOM_OPS, *QUANTIZER_OPS, "Dropout", "Constant")
_FREE_GROWTH_BYTES = 1 << 16
_PLAIN_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def fold_constants(model: Model) -> None:
    """Replace what is computed from constants alone with its values, in place."""
    _fold_in_numpy(model)
    _fold_in_onnxruntime(model)


def _fold_in_numpy(model: Model) -> None:
    for node in model.nodes():
        values = _result_in_numpy(node)
        if values is not None:
            _replace(node.outputs[0], values)
    model.tidy()


def _result_in_numpy(node: Node) -> Array | None:
    """The node's result, if it is one of the usual wrappers of a weight."""
    values = node.constant(0)
    if values is None or not node.outputs or node.outputs[0].is_output:
        return None
    if node.kind == "Transpose":
        return values.transpose(node.attrs.get("perm"))
    if node.kind == "Cast" and node.attrs["to"] in _PLAIN_FLOATS and values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(helper.tensor_dtype_to_np_dtype(node.attrs["to"]), copy=False)
    return values if node.kind == "Identity" else None


def _fold_in_onnxruntime(model: Model) -> None:
    nodes, source_bytes = _foldable(model)
    folded = set(nodes)
    read_by_others = [tensor for tensor in source_bytes if not folded.issuperset(tensor.outputs)]
    wanted = [tensor for tensor in read_by_others if not tensor.is_output]
    for tensor, values in _evaluate(model, nodes, wanted).items():
        if not isinstance(values, np.ndarray):  # such as a sequence
            continue
        is_weight = any(reader.kind in LAYER_OPS for reader in tensor.outputs)
        # A large Expand or ConstantOfShape is smaller as a node.
        is_small = values.nbytes <= 2 * source_bytes[tensor] + _FREE_GROWTH_BYTES
        if is_weight or is_small:
            _replace(tensor, values)
    model.tidy()


def _foldable(model: Model) -> tuple[list[Node], dict[Tensor, int]]:
    """The nodes that depend on constants alone, and for each of their outputs the bytes of those constants."""
    nodes = []
    source_bytes: dict[Tensor, int] = {}
    for node in model.nodes():
        if node.domain or node.bodies or node.op in _NEVER_FOLDED:
            continue
        operands = [tensor for tensor in node.inputs if tensor.name]
        if not operands or not all(isinstance(tensor, Constant) or tensor in source_bytes for tensor in operands):
            continue
        sizes = [tensor.values.nbytes if isinstance(tensor, Constant) else source_bytes[tensor] for tensor in operands]
        source_bytes |= {tensor: sum(sizes) for tensor in node.outputs if tensor.name}
        nodes.append(node)
    return nodes, source_bytes


def _replace(tensor: Tensor, values: Array) -> None:
    redirect(tensor, Constant(tensor.name, values))
    producer = tensor.producer
    if producer is not None and len(producer.outputs) > 1:  # it may live on for another output
        tensor.name += "_folded"


def _evaluate(model: Model, nodes: list[Node], wanted: list[Tensor]) -> dict[Tensor, Any]:
    if not wanted:
        return {}
    try:
        subgraph = model.subset(nodes, inputs=[], outputs=wanted)
        values = Runtime().open(subgraph, optimized=False).run({})
    except Error:
        return {}  # folding is only a convenience: running the whole model says what is wrong with it
    return {tensor: values[tensor.name] for tensor in wanted}
