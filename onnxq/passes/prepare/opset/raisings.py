"""The rules that raise a node past an opset which changed its op. `RAISINGS` lists them."""

import numpy as np

from onnxq.graph.ir import Model, Node, Tensor, Variable
from onnxq.passes.prepare.opset.rules import GRID_MODES, CannotConvert, Rule, integers, node_adder, take_output


def _raise_scan_9(model: Model, node: Node) -> None:
    raise CannotConvert("has the batch axis that only opset 8 knew")


def _raise_upsample_10(model: Model, node: Node) -> None:
    node.op = "Resize"
    node.attrs["nearest_mode"] = "floor"  # tells the next rule that no axis shrinks


def _raise_resize_11(model: Model, node: Node) -> None:
    """The nearest position used to be rounded down along an axis that grows, and up along one that shrinks."""
    scales = node.constant(1)
    node.set_input(2, node.inputs[1])
    node.set_input(1, Variable(""))
    node.attrs["coordinate_transformation_mode"] = "asymmetric"
    if node.attrs.get("mode", "nearest") != "nearest":
        node.attrs["mode"] = "linear"
    elif "nearest_mode" in node.attrs or (scales is not None and scales.min() >= 1):
        node.attrs["nearest_mode"] = "floor"
    elif scales is not None and scales.max() <= 1:
        node.attrs["nearest_mode"] = "ceil"
    else:
        _shrink_then_grow(model, node)


def _shrink_then_grow(model: Model, node: Node) -> None:
    """Split a Resize in two, as each has only one way of rounding."""
    add = node_adder(model, node)
    data, _, scales = node.inputs
    one = np.ones(1, np.float32)
    shrinking_scales = add("Min", scales, one)
    shrunk = add("Resize", data, Variable(""), shrinking_scales, **node.attrs, nearest_mode="ceil")
    node.set_input(0, shrunk)
    node.set_input(2, add("Max", scales, one))
    node.attrs["nearest_mode"] = "floor"


def _raise_scatter_11(model: Model, node: Node) -> None:
    node.op = "ScatterElements"


def _raise_resize_13(model: Model, node: Node) -> None:
    """Opset 13 dropped the mode whose positions are those of half_pixel plus a half."""
    is_dropped = node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    rounds_down = node.attrs.get("mode", "nearest") == "nearest" and node.attrs.get("nearest_mode") == "floor"
    if is_dropped and rounds_down:
        node.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _raise_softmax_13(model: Model, node: Node) -> None:
    """It used to act on all the axes from `axis` on, as one."""
    data = node.inputs[0]
    axis = node.attrs["axis"]
    node.attrs["axis"] = -1
    is_last_axis = axis == -1 or axis + 1 == data.rank
    if not is_last_axis:
        node.set_input(0, model.add(node.graph, "Flatten", [data], f"{data.name}_flat", axis=axis))
        _restore_shape(model, node, data)


def _restore_shape(model: Model, node: Node, data: Tensor) -> None:
    """Reshape a node's output as `data` is shaped."""
    result = take_output(model, node, "flat")
    shape = model.add(node.graph, "Shape", [data], f"{data.name}_shape")
    model.add(node.graph, "Reshape", [node.outputs[0], shape], result)


def _raise_normalization_13(model: Model, node: Node) -> None:
    """onnx's checker refuses the newer op unless its default is written out."""
    node.attrs.setdefault("axes", [0, 2, 3])


def _raise_roi_align_16(model: Model, node: Node) -> None:
    node.attrs["coordinate_transformation_mode"] = "output_half_pixel"


def _raise_split_18(model: Model, node: Node) -> None:
    if node.input(1) is None:
        node.attrs["num_outputs"] = len(node.outputs)


def _raise_dft_20(model: Model, node: Node) -> None:
    """The default axis used to be 1."""
    if node.input(2) is None:
        model.set_constant(node, 2, np.array(1, np.int64), "axis")


def _raise_grid_sample_20(model: Model, node: Node) -> None:
    mode = node.attrs["mode"]
    node.attrs["mode"] = GRID_MODES.get(mode, mode)


def _raise_group_normalization_21(model: Model, node: Node) -> None:
    """It used to have one scale and bias for each group, as an InstanceNormalization of the groups has."""
    data = node.inputs[0]
    by_group = integers(0, node.attrs.pop("num_groups"), -1)
    node.op = "InstanceNormalization"
    node.source_op = "GroupNormalization"
    node.set_input(0, model.add(node.graph, "Reshape", [data, by_group], f"{data.name}_groups"))
    _restore_shape(model, node, data)


RAISINGS: dict[tuple[str, int], Rule] = {
    ("Scan", 9): _raise_scan_9,
    ("Upsample", 10): _raise_upsample_10,
    ("Resize", 11): _raise_resize_11,
    ("Scatter", 11): _raise_scatter_11,
    ("Resize", 13): _raise_resize_13,
    ("Softmax", 13): _raise_softmax_13,
    ("LogSoftmax", 13): _raise_softmax_13,
    ("Hardmax", 13): _raise_softmax_13,
    ("MeanVarianceNormalization", 13): _raise_normalization_13,
    ("RoiAlign", 16): _raise_roi_align_16,
    ("Split", 18): _raise_split_18,
    ("DFT", 20): _raise_dft_20,
    ("GridSample", 20): _raise_grid_sample_20,
    ("GroupNormalization", 21): _raise_group_normalization_21,
}
