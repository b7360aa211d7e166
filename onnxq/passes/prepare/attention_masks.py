"""Writing attention's masks in one form that FP16 holds and TensorRT fuses. Outputs stay the same.

Exporters hide a key with FP32's least value or with -inf, which keeps the Softmax in FP32. Some also turn the Softmax's
NaNs into zeros, and that *guard* keeps the attention from fusing over a range of lengths. Both become:

    (Softmax(scores * counts + bias) @ values) * sees

- `bias` is the mask less each row's largest entry, and at least -10,000. That changes no probability.
- `counts` is 0 in a row that is wholly hidden. FP32 loses the scores in so large a sum, and weighs the keys alike.
- `sees` is 0 in a row that is wholly -inf, as the guard made it. It is left out where no row can be.

All three depend on the mask alone, so a model's layers share them.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxq.graph.attention import Attention, Passage, attention_of, way_to_softmax
from onnxq.graph.ir import FLOAT32, Constant, Model, Node, Tensor, upstream_of
from onnxq.graph.layers import MOVING_OPS, RESHAPES
from onnxq.graph.masks import is_huge, mask_tensors
from onnxq.numerics.arrays import Array

LEAST_OPSET = 18
"""From it on, ReduceMax takes its axes as an input."""
_HIDDEN = np.array(-1e4, np.float32)
_LEAST = np.array(np.finfo(np.float32).min)
_DROWNING = np.array(-1e9, np.float32)  # FP32's steps are 64 apart there
_ZERO = np.array(0, np.float32)


@dataclass(frozen=True)
class _Mask:
    bias: Tensor
    counts: Tensor
    sees: Tensor


def write_attention_masks(model: Model) -> bool:
    """Rewrite, in place, each attention whose mask or guard is in a known form. Returns whether a mask was."""
    nodes = model.nodes()
    masks = mask_tensors(nodes)
    written: dict[tuple[object, ...], _Mask] = {}
    for node in nodes:
        attention = attention_of(node)
        if attention is None or node is not attention.scores or not _is_over_last_axis(attention.softmax):
            continue
        way = way_to_softmax(attention)
        masking = _masking_part(way, masks)
        if not all(_only_masks(passage) for passage in masking):
            continue
        guard = _guard_of(attention.softmax)
        hides_rows = guard is not None and _may_be_infinite(masking, masks)
        if hides_rows and not _keeps_shape(attention, way, guard):
            continue

        if masking:
            key = tuple(map(_key_of, masking))
            if key not in written:
                written[key] = _mask_of(model, masking)
            _add_to_scores(model, written[key], masking)
            if hides_rows:
                _gate_result(model, written[key].sees, attention.mixing)
        if guard is not None:
            _remove_guard(guard, attention.softmax)
    model.tidy()
    return bool(written)


def _is_over_last_axis(softmax: Node) -> bool:
    rank = softmax.inputs[0].rank
    axis = softmax.attrs.get("axis", -1)
    return softmax.inputs[0].dtype == FLOAT32 and (axis == -1 or axis + 1 == rank)


def _masking_part(way: list[Passage], masks: set[Tensor]) -> list[Passage]:
    """From the first node that brings in a mask, to the last that is no reshape."""

    def brings_mask(passage: Passage) -> bool:
        return any(tensor in masks or is_huge(tensor) or _is_given(tensor) for tensor in passage.others)

    start = next((index for index, passage in enumerate(way) if brings_mask(passage)), len(way))
    part = way[start:]
    while part and part[-1].node.kind in RESHAPES:
        part.pop()
    return part


def _is_given(tensor: Tensor) -> bool:
    """Whether a float tensor comes from outside, so that it may hold any value."""
    origin = upstream_of(tensor, MOVING_OPS)
    return origin.dtype == FLOAT32 and origin.producer is None and not isinstance(origin, Constant)


def _only_masks(passage: Passage) -> bool:
    """Whether a node adds to the scores, or puts a huge negative constant in place of some."""
    node = passage.node
    if node.outputs[0].only_reader is None:
        return False
    if node.kind == "Add":
        return True
    fill = passage.others[-1] if passage.others else None
    is_hiding = isinstance(fill, Constant) and is_huge(fill) and bool((fill.values < 0).all())
    return is_hiding and node.kind in ("Where", "Max") and len(node.inputs) <= 3


def _guard_of(softmax: Node) -> Node | None:
    """The Where of `Where(IsNaN(p), 0, p)`, if nothing else reads the probabilities `p`."""
    probabilities = softmax.outputs[0]
    readers = {reader.kind: reader for reader in probabilities.readers}
    if len(probabilities.readers) != 2 or readers.keys() != {"IsNaN", "Where"} or probabilities.is_output:
        return None
    where = readers["Where"]
    fill = where.constant(1)
    gives_zeros = fill is not None and fill.size == 1 and not fill.any()
    return where if gives_zeros and readers["IsNaN"].outputs[0].only_reader is where else None


def _may_be_infinite(masking: list[Passage], masks: set[Tensor]) -> bool:
    """Whether the mask may hold -inf. It cannot if it is made from a single finite constant."""
    pending = [tensor for passage in masking for tensor in passage.others]
    constants = 0
    while pending and constants < 2:
        tensor = pending.pop()
        if _is_given(tensor) or (is_huge(tensor) and np.isinf(tensor.values).any()):
            return True
        constants += is_huge(tensor)
        if tensor in masks:
            pending += tensor.inputs[0].inputs
    return constants > 1


def _keeps_shape(attention: Attention, way: list[Passage], guard: Node | None) -> bool:
    """Whether the result has the rows of the mask, and nothing else reads the guarded probabilities."""
    is_direct = guard is not None and guard.outputs[0].only_reader is attention.mixing
    return is_direct and not any(passage.node.kind in (*RESHAPES, "Transpose") for passage in way)


def _key_of(passage: Passage) -> tuple[object, ...]:
    """Equal for two nodes that do the same to their scores."""
    node = passage.node
    others = [
        tensor.values.item() if isinstance(tensor, Constant) and tensor.values.size == 1 else tensor
        for tensor in passage.others
    ]
    return node.graph, node.op, passage.index, *others


def _mask_of(model: Model, masking: list[Passage]) -> _Mask:
    """From what these nodes make of scores that are all zero."""
    last = masking[-1].node

    def add(op: str, *operands: Tensor | Array, **attrs: object) -> Tensor:
        return model.add(last.graph, op, operands, f"{last.name}_mask", **attrs)

    mask: Tensor | Array = _ZERO
    for passage in masking:
        operands: list[Tensor | Array] = list(passage.others)
        if passage.node.kind == "Where":  # it drops the scores, however small its constant is
            operands[-1] = np.minimum(passage.others[-1].values, _LEAST)
        operands.insert(passage.index, mask)
        mask = add(passage.node.op, *operands)
    largest = add("ReduceMax", mask, np.array([-1]))
    shifted = add("Sub", mask, add("Max", largest, _LEAST))  # -inf less -inf would be NaN
    return _Mask(
        bias=add("Max", shifted, _HIDDEN),
        counts=add("Cast", add("Greater", largest, _DROWNING), to=TensorProto.FLOAT),
        sees=add("Cast", add("GreaterOrEqual", largest, _LEAST), to=TensorProto.FLOAT),
    )


def _add_to_scores(model: Model, mask: _Mask, masking: list[Passage]) -> None:
    """The last of the masking nodes becomes the Add, and so keeps its name."""
    first = masking[0]
    last = masking[-1].node
    scores = first.node.inputs[first.index]
    counted = model.add(last.graph, "Mul", [scores, mask.counts], f"{last.name}_counted")
    last.op = "Add"
    last.inputs = [counted, mask.bias]


def _gate_result(model: Model, sees: Tensor, mixing: Node) -> None:
    result = mixing.outputs[0]
    ungated = model.variable(f"{result.name}_ungated", result.dtype, result.shape)
    mixing.outputs[0] = ungated
    model.add(mixing.graph, "Mul", [ungated, sees], result)


def _remove_guard(guard: Node, softmax: Node) -> None:
    """The probabilities keep the guard's name for them, which scale tables know."""
    guarded = guard.outputs[0]
    guard.detach()
    softmax.outputs[0] = guarded
