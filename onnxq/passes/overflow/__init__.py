"""Finding the FP16 tensors that overflow on given data.

onnxruntime's CPU provider computes most FP16 ops in FP32 and drops the Casts between them, so a model's outputs do not
show an overflow. Instead, `ranges.py` runs a copy wholly in FP32, and measures each tensor that was FP16. `masks.py`
finds the tensors in which a huge negative value is meant, and does no harm.
"""

from collections.abc import Container, Iterable
from typing import Any

import onnx

from onnxq.data.batch import Batch
from onnxq.graph.functions import inline_local_functions
from onnxq.graph.ir import FLOAT16, Model, Tensor
from onnxq.graph.shapes import infer_shapes
from onnxq.passes.collect import SAME_VALUES
from onnxq.passes.overflow.masks import harmless_masks
from onnxq.passes.overflow.ranges import ROUNDS_TO_INFINITY, Range, measure_ranges, run_time_tensors
from onnxq.runtime.ort_backends import Runtime

_EXPLOSIVE = ("Exp", "Pow", "Sinh", "Cosh", "ReduceProd")
"""These can pass FP32's range too, from inputs that FP16 holds."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def overflowing_tensors(model: Model, batches: Iterable[Batch], runtime: Runtime) -> dict[str, float]:
    """The FP16 tensors that pass FP16's largest number on these batches, in graph order.

    Each comes with the largest magnitude that it would hold if none overflowed, or inf where that is not known.
    Infinities that the model means to have, as in a mask, do not count.
    """
    if not model.header.functions and not has_half(model):
        return {}
    model = inline_local_functions(model.copy())
    if not has_half(model):
        return {}
    infer_shapes(model)
    ranges = measure_ranges(model, batches, runtime)
    masks = harmless_masks(model, ranges)

    overflowing: dict[str, float] = {}
    for tensor in run_time_tensors(model.graph):
        producer = tensor.producer
        if producer is not None and producer.kind in SAME_VALUES:
            largest = overflowing.get(producer.inputs[0].name, 0.0)
        elif tensor.dtype == FLOAT16 and tensor.name in ranges:
            seen = ranges[tensor.name]
            with_infinity = _infinity_is_overflow(tensor, seen, overflowing)
            largest = seen.above.largest(with_infinity=with_infinity)
            if tensor not in masks:
                largest = max(largest, seen.below.largest(with_infinity=with_infinity))
        else:
            continue
        if largest >= ROUNDS_TO_INFINITY:
            overflowing[tensor.name] = largest
    return overflowing


def _infinity_is_overflow(tensor: Tensor, seen: Range, overflowing: Container[str]) -> bool:
    """Whether an infinity here is an overflow. Any other one FP32 has too: a constant's, an input's, or Log(0)."""
    producer = tensor.producer
    if producer is None:
        return False
    follows_overflow = any(operand.name in overflowing for operand in producer.inputs)
    return seen.ran_in_half or producer.kind in _EXPLOSIVE or follows_overflow


def has_half(model: Model) -> bool:
    """Whether anything brings FP16 into the graph. This needs no type inference."""
    if any(tensor.dtype == FLOAT16 for tensor in model.tensors().values()):
        return True
    return any(_is_half_attribute(name, value) for node in model.nodes() for name, value in node.attrs.items())


def _is_half_attribute(name: str, value: Any) -> bool:
    """Whether an attribute holds an FP16 tensor, or names FP16 as a type."""
    if isinstance(value, onnx.AttributeProto):
        return value.t.data_type == onnx.TensorProto.FLOAT16
    return name in _TYPE_ATTRIBUTES and value == onnx.TensorProto.FLOAT16
