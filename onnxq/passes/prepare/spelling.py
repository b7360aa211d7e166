"""Writing ops in the form that older parsers read. No value changes."""

from onnx import helper

from onnxq.graph.ir import Model, Variable
from onnxq.graph.layers import CONVOLUTIONS, layers_of


def write_kernel_shapes(model: Model) -> None:
    """Give each convolution its kernel_shape. Before 10.4, TensorRT cannot infer it from a weight behind a DQ."""
    for layer in layers_of(model):
        if layer.node.op in CONVOLUTIONS and layer.weight_index is not None and layer.weight.ndim > 2:
            layer.node.attrs.setdefault("kernel_shape", list(layer.weight.shape[2:]))


def leave_out_empty_inputs(model: Model) -> None:
    """Drop a Resize's empty region, scales or sizes. Inside a body, onnx's checker cannot see that they are empty."""
    for node in model.nodes():
        if node.kind != "Resize":
            continue
        for index in range(1, len(node.inputs)):
            values = node.constant(index)
            if values is not None and not values.size:
                node.set_input(index, Variable(""))


def write_cast_likes_as_casts(model: Model) -> bool:
    """Turn each CastLike whose type is known into a Cast, as TensorRT 8.6 has only that. Returns whether any was."""
    changed = False
    for node in model.nodes():
        dtype = node.inputs[1].dtype if node.kind == "CastLike" else None
        if dtype is not None:
            node.op = "Cast"
            node.attrs["to"] = helper.np_dtype_to_tensor_dtype(dtype)
            node.inputs.pop()
            changed = True
    return changed
