"""Matching the inputs and outputs of two models, the second of which another tool may have written."""

from dataclasses import replace

import numpy as np

from onnxq.data.batch import Batch
from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model


def require_same_inputs(fp32: Model, quantized: Model) -> None:
    """Refuse two models that cannot take the same feed."""
    wanted = [tensor.name for tensor in fp32.graph.inputs]
    got = [tensor.name for tensor in quantized.graph.inputs]
    if set(wanted) != set(got):
        raise _mismatch("inputs", fp32, quantized, wanted, got)


def paired_outputs(fp32: Model, quantized: Model) -> dict[str, str]:
    """The second model's name for each FP32 output: the same, or by position where another tool has renamed them."""
    wanted = [tensor.name for tensor in fp32.graph.outputs]
    got = [tensor.name for tensor in quantized.graph.outputs]
    if set(wanted) <= set(got):
        return {name: name for name in wanted}
    if len(wanted) != len(got):
        raise _mismatch("outputs", fp32, quantized, wanted, got)
    renamed = (name for name in got if name not in wanted)
    return {name: name if name in got else next(renamed) for name in wanted}


def retyped(batch: Batch, model: Model) -> Batch:
    """The batch in the model's own float types, as some tools make the inputs FP16."""
    floats = [tensor for tensor in model.graph.inputs if tensor.dtype is not None and "float" in tensor.dtype.name]
    converted = {tensor.name: np.asarray(batch.feed[tensor.name], tensor.dtype) for tensor in floats}
    return replace(batch, feed=batch.feed | converted)


def _mismatch(what: str, fp32: Model, quantized: Model, wanted: list[str], got: list[str]) -> Error:
    return Error(f"{quantized.label}: got the {what} {quoted(got)}, expected those of {fp32.label}: {quoted(wanted)}")
