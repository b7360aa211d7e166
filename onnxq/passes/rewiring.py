"""Changing which node makes a tensor, so that the tensor keeps its name."""

from onnxq.graph.ir import Node, Tensor, redirect


def replace_output(node: Node, old: Tensor, new: Tensor) -> None:
    """Have a node make `new` in place of its output `old`."""
    node.outputs[list(node.outputs).index(old)] = new


def remove_keeping_output(node: Node, source: Tensor) -> None:
    """Remove a node whose output equals `source`. The producer of `source` then makes that output itself."""
    producer = source.inputs[0]
    result = node.outputs[0]
    node.detach()
    redirect(source, result)
    replace_output(producer, source, result)
