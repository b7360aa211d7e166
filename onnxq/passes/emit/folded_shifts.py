"""Folding away the Add that centres a normalization's result, where a skip connection reads that result too.

The normalization's offset takes the shift. The bias of the layer that the skip is added to takes it back.
"""

from collections.abc import Container

from onnxq.graph.ir import Constant, Model, Node, Tensor, redirect
from onnxq.numerics.arrays import Array

Operand = tuple[Node, int]


def fold_shifts(model: Model, with_pairs: Container[str]) -> None:
    """Fold each such Add, in place. The nodes `with_pairs` are to read quantized tensors, whose values must stay."""
    for node in model.nodes():
        if node.kind == "Add" and node.name not in with_pairs:
            _fold(model, node, with_pairs)
    model.tidy()


def _fold(model: Model, centring: Node, with_pairs: Container[str]) -> None:
    data = centring.inputs[0]
    shift = centring.constant(1)
    offset = _offset_of(data)
    skips = [reader for reader in data.readers if reader is not centring]
    biases = [bias for skip in skips if skip.name not in with_pairs and (bias := _bias_beside(skip, data))]
    if shift is None or shift.ndim != 1 or offset is None or offset[0].graph is not centring.graph:
        return
    if data.is_output or not skips or len(biases) < len(skips) or any(add is centring for add, _ in biases):
        return

    _add_to(model, offset, shift)
    for bias in biases:
        _add_to(model, bias, -shift)
        _rename_layer_result(model, bias)

    centred = centring.outputs[0]
    centring.detach()
    redirect(data, centred)
    offset[0].outputs[0] = centred


def _rename_layer_result(model: Model, bias: Operand) -> None:
    """It no longer holds FP32's values, so `compare --layers` must go on to the sum, which does."""
    add, index = bias
    for tensor in (add.inputs[1 - index], add.outputs[0]):
        if tensor.producer is not None and not tensor.is_output:
            tensor.name = model.names.fresh(f"{tensor.name}_shifted")


def _offset_of(tensor: Tensor) -> Operand | None:
    """The constant that was added to each of a tensor's channels last."""
    node = tensor.producer
    if node is None or tensor is not node.outputs[0]:
        return None
    indices = {"LayerNormalization": (2,), "Add": (0, 1)}.get(node.kind, ())
    return next(((node, index) for index in indices if _is_vector(node.input(index))), None)


def _bias_beside(skip: Node, data: Tensor) -> Operand | None:
    """The bias in what a skip connection's Add joins `data` to, if nothing else sees that."""
    if skip.kind != "Add":
        return None
    other = skip.other_input(data)
    is_sum = other.producer is not None and other.producer.kind == "Add"
    return _offset_of(other) if is_sum and other is not data and other.only_reader is skip else None


def _is_vector(tensor: Tensor | None) -> bool:
    return isinstance(tensor, Constant) and tensor.values.ndim == 1


def _add_to(model: Model, operand: Operand, amounts: Array) -> None:
    node, index = operand
    model.set_constant(node, index, node.inputs[index].values + amounts)
