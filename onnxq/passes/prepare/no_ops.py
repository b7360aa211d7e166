"""Removing the nodes that change nothing, as they hide the patterns that fuse.

These are Identity, a Cast to the same type, and Dropout at inference. One that makes an output stays.
"""

from onnx import helper

from onnxq.graph.ir import Model, Node, redirect


def remove_no_ops(model: Model) -> None:
    """Remove those nodes, in place."""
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
        mask_is_used = any(mask.outputs or mask.is_output for mask in node.outputs[1:])
        return not _may_be_training(node) and not mask_is_used
    return node.kind == "Identity"


def _may_be_training(dropout: Node) -> bool:
    if dropout.input(2) is None:
        return False
    training_mode = dropout.constant(2)
    return training_mode is None or bool(training_mode.any())
