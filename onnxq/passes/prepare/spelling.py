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
            if (values := node.constant(index)) is not None and not values.size:
                node.set_input(index, Variable(""))


def name_cast_types(model: Model) -> bool:
    """Turn each CastLike whose type is known into a Cast, as TensorRT 8.6 has only that. Returns whether any was."""
    casts = [(x, x.inputs[1].dtype) for x in model.nodes() if x.kind == "CastLike" and x.inputs[1].dtype is not None]
    for node, dtype in casts:
        node.op, node.attrs["to"] = "Cast", helper.np_dtype_to_tensor_dtype(dtype)
        node.inputs.pop()
    return bool(casts)
