"""Turning an Einsum with a constant weight into a MatMul, which is how Keras and JAX write dense layers.

The summed axes must be the activation's last ones, and the weight's other axes must follow the rest in the result:
`abc,cd->abd`, `abc,cde->abde` and `abcd,cde->abe` all are so.
"""

import math
from dataclasses import dataclass

from onnxq.graph.ir import FLOAT32, Model, Node, Tensor
from onnxq.graph.replacing import Replacement


@dataclass(frozen=True)
class _Labels:
    """The axes of an Einsum that is a dense layer. In `abc,cde->abde`, ab is kept, c is summed and de is added."""

    kept: str
    summed: str
    added: str
    of_weight: str
    """`summed` and `added`, in the order in which the weight has them."""


def write_einsums_as_products(model: Model) -> bool:
    """Rewrite each such Einsum in place, and return whether there was one."""
    einsums = [node for node in model.nodes() if node.kind == "Einsum" and len(node.inputs) == 2]
    rewritten = [_write_as_product(model, node) for node in einsums]
    return any(rewritten)


def _write_as_product(model: Model, node: Node) -> bool:
    """Write a Reshape that joins the summed axes, a MatMul, and a Reshape that splits the added ones."""
    weight_index = 1 if node.constant(1) is not None else 0
    weight = node.constant(weight_index)
    data = node.inputs[1 - weight_index]
    labels = _dense_labels(node.attrs["equation"], weight_index)
    if weight is None or weight.dtype != FLOAT32 or labels is None:
        return False

    weight = weight.transpose([labels.of_weight.index(label) for label in labels.summed + labels.added])
    summed_shape = weight.shape[: len(labels.summed)]
    added_shape = weight.shape[len(labels.summed) :]
    # Einsum broadcasts an axis of length 1, and MatMul does not.
    if 1 in summed_shape or any(data.dim(axis) == 1 for axis in range(-len(summed_shape), 0)):
        return False
    kept_axes = _kept_axes(labels, data)
    needs_reshape = weight.ndim > 2
    if needs_reshape and kept_axes is None:
        return False

    add = Replacement(model, node)
    kept_shape = [0] * (kept_axes or 0)  # to a Reshape, 0 means the length that the axis has
    depth = math.prod(summed_shape)
    if len(summed_shape) > 1:
        data = add("Reshape", data, [*kept_shape, depth])
    matrix = model.constant(f"{node.inputs[weight_index].name}_matrix", weight.reshape(depth, -1))
    product = add("MatMul", data, matrix)
    result = add("Reshape", product, [*kept_shape, *added_shape]) if len(added_shape) > 1 else product
    add.finish(result, heir=product)
    return True


def _dense_labels(equation: str, weight_index: int) -> _Labels | None:
    """The equation's labels by role, or None if it is no dense layer."""
    operands, arrow, of_result = equation.replace(" ", "").partition("->")
    if not arrow:
        of_result = _implicit_result(operands)
    of_operands = operands.split(",")
    of_weight = of_operands[weight_index]
    of_data = of_operands[1 - weight_index]

    summed = "".join(label for label in of_data if label in of_weight)
    kept = of_data.removesuffix(summed)
    added = of_result.removeprefix(kept)
    if not summed or not added or "." in of_weight:
        return None
    if kept + summed != of_data or kept + added != of_result or sorted(summed + added) != sorted(of_weight):
        return None
    letters = (kept + summed + added).replace("...", "")
    if len(set(letters)) < len(letters):
        return None
    return _Labels(kept, summed, added, of_weight)


def _implicit_result(operands: str) -> str:
    """With no arrow, the result has the ellipsis, and then the labels that occur once, in alphabetical order."""
    once = sorted(label for label in operands if label.isalpha() and operands.count(label) == 1)
    ellipsis = "..." if "..." in operands else ""
    return ellipsis + "".join(once)


def _kept_axes(labels: _Labels, data: Tensor) -> int | None:
    """How many axes of the activation are kept. With an ellipsis, only its rank can tell."""
    if "." not in labels.kept:
        return len(labels.kept)
    return None if data.rank is None else data.rank - len(labels.summed)
