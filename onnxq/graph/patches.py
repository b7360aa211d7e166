"""A layer's input as the rows that its weight multiplies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.numerics.arrays import Array


def sampled_patches(layer: Layer, values: Array, most: int, random: np.random.Generator) -> Array:
    """[rows, channels x kernel positions], for at most `most` of a Conv's output positions."""
    batch, channels = values.shape[:2]
    sides = values.shape[2:]
    axes = _spatial_axes(layer, sides)
    output_shape = (batch, *(axis.output_length for axis in axes))
    chosen = chosen_rows(math.prod(output_shape), most, random)
    sample, *output_positions = np.unravel_index(chosen, output_shape)
    kernel_positions = np.indices(layer.weight.shape[2:]).reshape(len(axes), -1)

    # For each axis, [rows, kernel positions] of indices into the input. Those in the padding are out of range.
    indices = [
        output_positions[number][:, None] * axis.stride + kernel_positions[number] * axis.dilation - axis.padding_before
        for number, axis in enumerate(axes)
    ]
    in_range = [(index >= 0) & (index < side) for index, side in zip(indices, sides, strict=True)]
    is_inside = np.logical_and.reduce(in_range)
    flat_indices = np.ravel_multi_index(indices, sides, mode="clip")

    planes = values.reshape(batch, channels, -1)
    if batch == 1:
        patches = planes[0].take(flat_indices, axis=1).swapaxes(0, 1)
    else:
        patches = planes[sample[:, None], :, flat_indices].swapaxes(1, 2)
    zero_padded = np.multiply(patches, is_inside[:, None], order="C")
    return zero_padded.reshape(len(flat_indices), channels * kernel_positions.shape[1])


def chosen_rows(count: int, most: int, random: np.random.Generator) -> Array:
    """The indices of at most `most` of `count` rows, drawn at random and sorted."""
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, replace=False))


@dataclass(frozen=True)
class _Axis:
    """How a Conv's kernel moves along one spatial axis."""

    stride: int
    dilation: int
    padding_before: int
    output_length: int


def _spatial_axes(layer: Layer, sides: Sequence[int]) -> list[_Axis]:
    attrs = layer.node.attrs
    kernel = layer.weight.shape[2:]
    rank = len(kernel)
    strides = attrs.get("strides", [1] * rank)
    dilations = attrs.get("dilations", [1] * rank)
    pads = attrs.get("pads", [0] * 2 * rank)
    auto_pad = attrs.get("auto_pad", "NOTSET")
    axes = []
    for number, side in enumerate(sides):
        stride = strides[number]
        span = (kernel[number] - 1) * dilations[number] + 1
        if auto_pad.startswith("SAME"):
            padding = max((math.ceil(side / stride) - 1) * stride + span - side, 0)
            before = (padding + 1) // 2 if auto_pad == "SAME_LOWER" else padding // 2
        else:
            before = pads[number]
            padding = before + pads[rank + number]
        output_length = (side + padding - span) // stride + 1
        axes.append(_Axis(stride, dilations[number], before, output_length))
    return axes
