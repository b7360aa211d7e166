"""Finding the inputs whose values set a shape. TensorRT calls them shape tensors, and builds for their range."""

import math

from onnxq.graph.ir import Model, Tensor

_SHAPE_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "OneHot", "Split"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}


def shape_inputs(model: Model) -> list[Tensor]:
    """The integer inputs that some shape is computed from."""
    pending: list[Tensor] = []
    for node in model.nodes():
        operands = map(node.input, _SHAPE_OPERANDS.get(node.kind, ()))
        pending += [tensor for tensor in operands if tensor is not None]
    reached = set(pending)
    while pending:
        producer = pending.pop().producer
        if producer is not None and producer.kind not in ("Shape", "Size"):
            new = [tensor for tensor in producer.inputs if tensor not in reached]
            pending += new
            reached.update(new)
    integers = [tensor for tensor in model.graph.inputs if tensor.dtype is not None and tensor.dtype.kind == "i"]
    return [tensor for tensor in integers if tensor in reached and tensor.is_static]


def value_count(tensor: Tensor) -> int:
    """How many values an input that sets a shape holds."""
    return math.prod(tensor.dim(axis) or 0 for axis in range(tensor.rank or 0))
