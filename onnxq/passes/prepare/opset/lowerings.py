"""The rules that lower a node to before an opset which changed its op. `LOWERINGS` lists them."""

import numpy as np
import onnx

from onnxq.graph.ir import Model, Node
from onnxq.passes.prepare.opset.rules import (
    GRID_MODES,
    REDUCTIONS,
    CannotConvert,
    Rule,
    integers,
    node_adder,
    take_output,
)


def _lower_split_18(model: Model, node: Node) -> None:
    """The newer op lets the last part be shorter, so the older one is told every length."""
    parts = node.attrs.pop("num_outputs", None)
    if parts is None:
        return
    add = node_adder(model, node)
    data = node.inputs[0]
    axis = node.attrs.get("axis", 0)
    known_length = data.dim(axis)
    length = integers(known_length) if known_length else add("Gather", add("Shape", data), integers(axis))
    full_parts = parts - 1
    rounded_up = add("Add", length, integers(full_parts))
    full_length = add("Div", rounded_up, integers(parts))
    last_length = add("Sub", length, add("Mul", full_length, integers(full_parts)))
    lengths = [full_length] * full_parts + [last_length]
    node.set_input(1, add("Concat", *lengths, axis=0))


def _lower_pad_18(model: Model, node: Node) -> None:
    """The older op has no `axes`, and takes an amount for every axis."""
    amounts = node.constant(1)
    axes = node.constant(3)
    rank = node.inputs[0].rank
    if amounts is not None and axes is not None and rank:
        every_axis = np.zeros((2, rank), np.int64)
        every_axis[:, axes] = amounts.reshape(2, -1)
        model.set_constant(node, 1, every_axis.reshape(-1))
        node.inputs.pop()


def _lower_reduction_18(model: Model, node: Node) -> None:
    """With axes given, `noop_with_empty_axes` means nothing."""
    axes = node.constant(1)
    if axes is not None and axes.size:
        node.attrs.pop("noop_with_empty_axes", None)


def _lower_resize_18(model: Model, node: Node) -> None:
    """The older op has no `axes`, and takes a scale for every axis."""
    scales = node.constant(2)
    rank = node.inputs[0].rank
    has_region = node.input(1) is not None
    if "axes" in node.attrs and scales is not None and scales.size and rank and not has_region:
        every_axis = np.ones(rank, np.float32)
        every_axis[node.attrs.pop("axes")] = scales
        model.set_constant(node, 2, every_axis)


def _lower_grid_sample_20(model: Model, node: Node) -> None:
    if node.inputs[0].rank not in (4, None):
        raise CannotConvert("samples a volume")
    older_names = {new: old for old, new in GRID_MODES.items()}
    mode = node.attrs["mode"]
    node.attrs["mode"] = older_names.get(mode, mode)


def _lower_dft_20(model: Model, node: Node) -> None:
    """The newer op's default axis is -2."""
    if node.input(2) is None:
        model.set_constant(node, 2, np.array(-2, np.int64), "axis")


def _lower_extreme_20(model: Model, node: Node) -> None:
    """Only the newer ReduceMax and ReduceMin take booleans."""
    data = node.inputs[0]
    if data.dtype == np.bool_:
        node.set_input(0, model.add(node.graph, "Cast", [data], f"{data.name}_numbers", to=onnx.TensorProto.FLOAT))
        result = take_output(model, node)
        # Of no values at all, the greatest is -inf and the least is inf, which this makes false and true.
        model.add(node.graph, "Greater", [node.outputs[0], np.zeros((), np.float32)], result)


def _lower_pool_22(model: Model, node: Node) -> None:
    """With `ceil_mode`, the older op counts a last window that starts in the padding, and the newer one does not.

    Without `ceil_mode`, the older op leaves that window out too.
    """
    if not node.attrs.get("ceil_mode") or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return
    kernel = node.attrs["kernel_shape"]
    spatial_axes = range(2, 2 + len(kernel))
    input_lengths = [node.inputs[0].dim(axis) or 0 for axis in spatial_axes]
    if not all(input_lengths):
        return
    spans = (np.array(kernel) - 1) * node.attrs.get("dilations", 1) + 1
    pads = node.attrs.get("pads", [0] * 2 * len(kernel))
    padding = np.reshape(pads, (2, len(kernel))).sum(axis=0)
    windows = (input_lengths + padding - spans) / node.attrs.get("strides", 1) + 1
    output_lengths = [node.outputs[0].dim(axis) for axis in spatial_axes]
    if output_lengths == np.floor(windows).tolist():
        node.attrs["ceil_mode"] = 0
    elif output_lengths != np.ceil(windows).tolist():
        raise CannotConvert("leaves out a last window along only some axes")


def _lower_mod_28(model: Model, node: Node) -> None:
    """Floats used to have only the remainder with the dividend's sign."""
    dividend, divisor = node.inputs
    if node.attrs.get("fmod") or dividend.dtype is None or dividend.dtype.kind in "iu":
        return
    add = node_adder(model, node)
    result = take_output(model, node)
    node.attrs["fmod"] = 1
    remainder = node.outputs[0]
    signed = add("Mul", remainder, add("Sign", divisor))
    signs_differ = add("Less", signed, np.zeros((), dividend.dtype))
    corrected = add("Add", remainder, divisor)
    model.add(node.graph, "Where", [signs_differ, corrected, remainder], result)


def _lower_gemm_29(model: Model, node: Node) -> None:
    """The older op takes only a matrix, so the leading axes become its rows."""
    data = node.inputs[0]
    bias = node.input(2)
    if data.rank in (2, None):
        return
    if node.attrs.get("transA") or (bias is not None and bias.rank not in (0, 1)):
        raise CannotConvert(f"has an input of rank {data.rank}, with transA or a bias for each row")
    add = node_adder(model, node)
    result = take_output(model, node)
    node.set_input(0, add("Flatten", data, axis=-1))
    leading_axes = add("Shape", data, end=-1)
    columns = add("Shape", node.outputs[0], start=1)
    shape = add("Concat", leading_axes, columns, axis=0)
    model.add(node.graph, "Reshape", [node.outputs[0], shape], result)


def _lower_hamming_window_29(model: Model, node: Node) -> None:
    """The older op has other coefficients. Any such window is a Hann window, times a factor and plus an offset."""
    alpha = np.float32(node.attrs.pop("alpha", 0.54))
    beta = np.float32(node.attrs.pop("beta", 0.46))
    output_type = node.attrs.pop("output_datatype", onnx.TensorProto.FLOAT)
    add = node_adder(model, node)
    result = take_output(model, node)
    node.op = "HannWindow"
    scaled = add("Mul", node.outputs[0], np.array(2 * beta))
    window = add("Add", scaled, np.array(alpha - beta))
    model.add(node.graph, "Cast", [window], result, to=output_type)


def _refusing(attribute: str, *new_values: str) -> Rule:
    """The rule for an attribute that gained values which the older op has no form for."""

    def refuse(model: Model, node: Node) -> None:
        if node.attrs.get(attribute) in new_values:
            raise CannotConvert(f"sets {attribute} to {node.attrs[attribute]!r}")

    return refuse


LOWERINGS: dict[tuple[str, int], Rule] = {
    ("Split", 18): _lower_split_18,
    ("Pad", 18): _lower_pad_18,
    **{(op, 18): _lower_reduction_18 for op in REDUCTIONS},
    ("Resize", 18): _lower_resize_18,
    ("ScatterND", 18): _refusing("reduction", "max", "min"),
    ("ScatterElements", 18): _refusing("reduction", "max", "min"),
    ("Pad", 19): _refusing("mode", "wrap"),
    ("Resize", 19): _refusing("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("GridSample", 20): _lower_grid_sample_20,
    ("DFT", 20): _lower_dft_20,
    ("ReduceMax", 20): _lower_extreme_20,
    ("ReduceMin", 20): _lower_extreme_20,
    ("MaxPool", 22): _lower_pool_22,
    ("AveragePool", 22): _lower_pool_22,
    ("Mod", 28): _lower_mod_28,
    ("ScatterND", 29): _refusing("reduction", "mean"),
    ("ScatterElements", 29): _refusing("reduction", "mean"),
    ("Gemm", 29): _lower_gemm_29,
    ("HammingWindow", 29): _lower_hamming_window_29,
}
