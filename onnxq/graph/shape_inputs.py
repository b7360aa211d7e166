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
    pending = [x for node in model.nodes() for i in _SHAPE_OPERANDS.get(node.kind, ()) if (x := node.input(i))]
    reached = set(pending)
    while pending:
        node = pending.pop().producer
        if node is not None and node.kind not in ("Shape", "Size"):
            pending += (new := [tensor for tensor in node.inputs if tensor not in reached])
            reached.update(new)
    integers = [x for x in model.graph.inputs if x in reached and x.dtype is not None and x.dtype.kind == "i"]
    return [tensor for tensor in integers if tensor.is_static]


def value_count(tensor: Tensor) -> int:
    """How many values such an input holds."""
    return math.prod(tensor.dim(axis) or 0 for axis in range(tensor.rank or 0))
