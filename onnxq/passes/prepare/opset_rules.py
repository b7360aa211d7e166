"""How single ops changed between opsets. Each key is an op and the opset in which it changed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxq.graph.ir import Model, Node, Tensor, Variable

Rule = Callable[[Model, Node], None]
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_SCATTERS = ("ScatterND", "ScatterElements")
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}

ATTRIBUTES_TO_INPUTS: dict[tuple[str, int], dict[str, Any]] = {
    ("Upsample", 9): {"scales": np.float32},
    ("Slice", 10): {"starts": np.int64, "ends": np.int64, "axes": np.int64},
    ("TopK", 10): {"k": np.int64},
    ("Clip", 11): {"min": None, "max": None},
    ("Pad", 11): {"pads": np.int64, "value": None},
    ("Dropout", 12): {"ratio": np.float32},
    ("Split", 13): {"split": np.int64},
    **{(op, 13): {"axes": np.int64} for op in ("Squeeze", "Unsqueeze", "ReduceSum")},
    **{(f"Reduce{kind}", 18): {"axes": np.int64} for kind in _REDUCTIONS},
    ("DFT", 20): {"axis": np.int64},
}
"""Attributes that became inputs of the same name, each with its type. None is the type of the data."""


class CannotConvert(Exception):
    """A node has no form in the wanted opset. The message continues a sentence that starts with its name."""


def _integers(*values: int) -> Any:
    return np.array(values, np.int64)


def _steps(model: Model, node: Node) -> Callable[..., Tensor]:
    """A function that adds a node beside this one, and returns its output."""

    def step(op: str, *inputs: Any, **attrs: Any) -> Tensor:
        return model.add(node.graph, op, inputs, f"{node.name}_{op.lower()}", **attrs)

    return step


def _new_output(model: Model, node: Node) -> Tensor:
    """Give a node another output, and return the old one, which further nodes are to make."""
    result = node.outputs[0]
    node.outputs[0] = model.variable(f"{result.name}_inner")
    return result


def _rename(op: str, model: Model, node: Node) -> None:
    node.op = op


def _raise_upsample_10(model: Model, node: Node) -> None:
    node.op = "Resize"
    node.attrs["nearest_mode"] = "floor"  # it shrinks no axis


def _raise_scan_9(model: Model, node: Node) -> None:
    raise CannotConvert("has the batch axis that only opset 8 knew")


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
        step = _steps(model, node)
        one = np.ones(1, np.float32)
        shrinking = step("Min", node.inputs[2], one)
        node.set_input(0, step("Resize", node.inputs[0], Variable(""), shrinking, **node.attrs, nearest_mode="ceil"))
        node.set_input(2, step("Max", node.inputs[2], one))
        node.attrs["nearest_mode"] = "floor"


def _raise_resize_13(model: Model, node: Node) -> None:
    """It dropped the mode whose positions are those of half_pixel plus a half."""
    is_dropped = node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    if is_dropped and node.attrs.get("mode", "nearest") == "nearest" and node.attrs.get("nearest_mode") == "floor":
        node.attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _raise_softmax_13(model: Model, node: Node) -> None:
    """It used to act on all the axes from `axis` on, as one."""
    data = node.inputs[0]
    axis = node.attrs["axis"]
    node.attrs["axis"] = -1
    if axis != -1 and axis + 1 != data.rank:
        node.set_input(0, model.add(node.graph, "Flatten", [data], f"{data.name}_flat", axis=axis))
        _restore_shape(model, node, data)


def _restore_shape(model: Model, node: Node, data: Tensor) -> None:
    """Reshape a node's output as `data` is shaped."""
    result = node.outputs[0]
    node.outputs[0] = model.variable(f"{result.name}_flat")
    shape = model.add(node.graph, "Shape", [data], f"{data.name}_shape")
    model.add(node.graph, "Reshape", [node.outputs[0], shape], result)


def _raise_normalization_13(model: Model, node: Node) -> None:
    """onnx's checker refuses the newer op unless its default is written out."""
    node.attrs.setdefault("axes", [0, 2, 3])


def _raise_dft_20(model: Model, node: Node) -> None:
    if node.input(2) is None:
        model.set_constant(node, 2, np.array(1, np.int64), "axis")


def _raise_grid_sample_20(model: Model, node: Node) -> None:
    node.attrs["mode"] = _GRID_MODES.get(node.attrs["mode"], node.attrs["mode"])


def _raise_group_normalization_21(model: Model, node: Node) -> None:
    """It used to have one scale and bias for each group, as an InstanceNormalization of the groups has."""
    data = node.inputs[0]
    by_group = _integers(0, node.attrs.pop("num_groups"), -1)
    node.op = "InstanceNormalization"
    node.source_op = "GroupNormalization"
    node.set_input(0, model.add(node.graph, "Reshape", [data, by_group], f"{data.name}_groups"))
    _restore_shape(model, node, data)


def _raise_roi_align_16(model: Model, node: Node) -> None:
    node.attrs["coordinate_transformation_mode"] = "output_half_pixel"


def _raise_split_18(model: Model, node: Node) -> None:
    if node.input(1) is None:
        node.attrs["num_outputs"] = len(node.outputs)


def _lower_split_18(model: Model, node: Node) -> None:
    """The newer op lets the last part be shorter, so the older one is told every length."""
    if (parts := node.attrs.pop("num_outputs", None)) is None:
        return
    step = _steps(model, node)
    axis = node.attrs.get("axis", 0)
    known = node.inputs[0].dim(axis)
    length = _integers(known) if known else step("Gather", step("Shape", node.inputs[0]), _integers(axis))
    full = step("Div", step("Add", length, _integers(parts - 1)), _integers(parts))
    last = step("Sub", length, step("Mul", full, _integers(parts - 1)))
    node.set_input(1, step("Concat", *[full] * (parts - 1), last, axis=0))


def _lower_pad_18(model: Model, node: Node) -> None:
    amounts, axes, rank = node.constant(1), node.constant(3), node.inputs[0].rank
    if amounts is not None and axes is not None and rank:
        every_axis = np.zeros((2, rank), np.int64)
        every_axis[:, axes] = amounts.reshape(2, -1)
        model.set_constant(node, 1, every_axis.reshape(-1))
        node.inputs.pop()


def _lower_resize_18(model: Model, node: Node) -> None:
    scales, rank = node.constant(2), node.inputs[0].rank
    if "axes" in node.attrs and scales is not None and scales.size and rank and node.input(1) is None:
        every_axis = np.ones(rank, np.float32)
        every_axis[node.attrs.pop("axes")] = scales
        model.set_constant(node, 2, every_axis)


def _lower_grid_sample_20(model: Model, node: Node) -> None:
    if node.inputs[0].rank not in (4, None):
        raise CannotConvert("samples a volume")
    mode = node.attrs["mode"]
    node.attrs["mode"] = {new: old for old, new in _GRID_MODES.items()}.get(mode, mode)


def _lower_dft_20(model: Model, node: Node) -> None:
    if node.input(2) is None:
        model.set_constant(node, 2, np.array(-2, np.int64), "axis")


def _lower_reduction_18(model: Model, node: Node) -> None:
    if (axes := node.constant(1)) is not None and axes.size:
        node.attrs.pop("noop_with_empty_axes", None)


def _lower_pool_22(model: Model, node: Node) -> None:
    """Rounding up used to count a last window that starts in the padding. Rounding down leaves that out too."""
    data, result = node.inputs[0], node.outputs[0]
    if not node.attrs.get("ceil_mode") or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return
    count = len(node.attrs["kernel_shape"])
    lengths = [data.dim(2 + axis) or 0 for axis in range(count)]
    if not all(lengths):
        return
    spans = (np.array(node.attrs["kernel_shape"]) - 1) * node.attrs.get("dilations", 1) + 1
    padding = np.reshape(node.attrs.get("pads", [0] * 2 * count), (2, count)).sum(0)
    windows = (lengths + padding - spans) / node.attrs.get("strides", 1) + 1
    wanted = [result.dim(2 + axis) for axis in range(count)]
    if wanted == np.floor(windows).tolist():
        node.attrs["ceil_mode"] = 0
    elif wanted != np.ceil(windows).tolist():
        raise CannotConvert("leaves out a last window along only some axes")


def _lower_mod_28(model: Model, node: Node) -> None:
    """Floats used to have only the remainder with the dividend's sign."""
    dividend, divisor = node.inputs
    if node.attrs.get("fmod") or dividend.dtype is None or dividend.dtype.kind in "iu":
        return
    step = _steps(model, node)
    result = _new_output(model, node)
    node.attrs["fmod"] = 1
    remainder = node.outputs[0]
    signs_differ = step("Less", step("Mul", remainder, step("Sign", divisor)), np.zeros((), dividend.dtype))
    model.add(node.graph, "Where", [signs_differ, step("Add", remainder, divisor), remainder], result)


def _lower_gemm_29(model: Model, node: Node) -> None:
    """The older op takes only a matrix, so the leading axes become its rows."""
    data, bias = node.inputs[0], node.input(2)
    if data.rank in (2, None):
        return
    if node.attrs.get("transA") or (bias is not None and bias.rank not in (0, 1)):
        raise CannotConvert(f"has an input of rank {data.rank}, with transA or a bias for each row")
    step = _steps(model, node)
    result = _new_output(model, node)
    node.set_input(0, step("Flatten", data, axis=-1))
    shape = step("Concat", step("Shape", data, end=-1), step("Shape", node.outputs[0], start=1), axis=0)
    model.add(node.graph, "Reshape", [node.outputs[0], shape], result)


def _lower_hamming_window_29(model: Model, node: Node) -> None:
    """The older op has other coefficients. Any such window is a Hann window, stretched and lifted."""
    alpha = np.float32(node.attrs.pop("alpha", 0.54))
    beta = np.float32(node.attrs.pop("beta", 0.46))
    kind = node.attrs.pop("output_datatype", onnx.TensorProto.FLOAT)
    step = _steps(model, node)
    result = _new_output(model, node)
    node.op = "HannWindow"
    window = step("Add", step("Mul", node.outputs[0], np.array(2 * beta)), np.array(alpha - beta))
    model.add(node.graph, "Cast", [window], result, to=kind)


def _lower_extreme_20(model: Model, node: Node) -> None:
    """Only the newer op takes booleans."""
    data = node.inputs[0]
    if data.dtype == np.bool_:
        node.set_input(0, model.add(node.graph, "Cast", [data], f"{data.name}_numbers", to=onnx.TensorProto.FLOAT))
        result = _new_output(model, node)
        # Of no values at all, the greatest is -inf and the least is inf, which this makes false and true.
        model.add(node.graph, "Greater", [node.outputs[0], np.zeros((), np.float32)], result)


def _refuse_values(name: str, values: Sequence[str], model: Model, node: Node) -> None:
    if node.attrs.get(name) in values:
        raise CannotConvert(f"sets {name} to {node.attrs[name]!r}")


RAISINGS: dict[tuple[str, int], Rule] = {
    ("Scan", 9): _raise_scan_9,
    ("Upsample", 10): _raise_upsample_10,
    ("Resize", 11): _raise_resize_11,
    ("Scatter", 11): partial(_rename, "ScatterElements"),
    ("Resize", 13): _raise_resize_13,
    **{(op, 13): _raise_softmax_13 for op in _SOFTMAXES},
    ("MeanVarianceNormalization", 13): _raise_normalization_13,
    ("RoiAlign", 16): _raise_roi_align_16,
    ("Split", 18): _raise_split_18,
    ("DFT", 20): _raise_dft_20,
    ("GridSample", 20): _raise_grid_sample_20,
    ("GroupNormalization", 21): _raise_group_normalization_21,
}
LOWERINGS: dict[tuple[str, int], Rule] = {
    ("Split", 18): _lower_split_18,
    ("Pad", 18): _lower_pad_18,
    **{(f"Reduce{kind}", 18): _lower_reduction_18 for kind in _REDUCTIONS},
    ("Resize", 18): _lower_resize_18,
    **{(op, 18): partial(_refuse_values, "reduction", ["max", "min"]) for op in _SCATTERS},
    ("Pad", 19): partial(_refuse_values, "mode", ["wrap"]),
    ("Resize", 19): partial(_refuse_values, "coordinate_transformation_mode", ["half_pixel_symmetric"]),
    ("GridSample", 20): _lower_grid_sample_20,
    ("DFT", 20): _lower_dft_20,
    **{(op, 20): _lower_extreme_20 for op in ("ReduceMax", "ReduceMin")},
    **{(op, 22): _lower_pool_22 for op in ("MaxPool", "AveragePool")},
    ("Mod", 28): _lower_mod_28,
    **{(op, 29): partial(_refuse_values, "reduction", ["mean"]) for op in _SCATTERS},
    ("Gemm", 29): _lower_gemm_29,
    ("HammingWindow", 29): _lower_hamming_window_29,
}
