"""A layer's input as the rows that its weight multiplies."""

import math

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.numerics.arrays import Array


def sampled_patches(layer: Layer, values: Array, most: int, random: np.random.Generator) -> Array:
    """[rows, channels x kernel positions], for at most `most` of a Conv's output positions."""
    attrs, kernel, sides = layer.node.attrs, layer.weight.shape[2:], values.shape[2:]
    rank = len(kernel)
    strides, dilations = attrs.get("strides", [1] * rank), attrs.get("dilations", [1] * rank)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    pads = attrs.get("pads", [0] * 2 * rank)
    if (mode := attrs.get("auto_pad", "NOTSET")).startswith("SAME"):
        totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in zip(sides, strides, spans, strict=True)]
        first = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        pads = first + [total - before for total, before in zip(totals, first, strict=True)]
    counts = [(sides[i] + pads[i] + pads[rank + i] - spans[i]) // strides[i] + 1 for i in range(rank)]
    chosen = chosen_rows(len(values) * math.prod(counts), most, random)
    sample, *starts = np.unravel_index(chosen, (len(values), *counts))
    offsets = np.indices(kernel).reshape(rank, -1)
    places = [starts[i][:, None] * strides[i] + offsets[i] * dilations[i] - pads[i] for i in range(rank)]
    inside = np.logical_and.reduce([(place >= 0) & (place < side) for place, side in zip(places, sides, strict=True)])
    flat = np.ravel_multi_index(places, sides, mode="clip")
    planes = values.reshape(*values.shape[:2], -1)
    if len(values) == 1:
        taken = planes[0].take(flat, axis=1).swapaxes(0, 1)
    else:
        taken = planes[sample[:, None], :, flat].swapaxes(1, 2)
    return np.multiply(taken, inside[:, None], order="C").reshape(len(flat), values.shape[1] * offsets.shape[1])


def chosen_rows(count: int, most: int, random: np.random.Generator) -> Array:
    """The indices of at most `most` of `count` rows, drawn at random and sorted."""
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, replace=False))
