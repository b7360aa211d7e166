"""Keeping a black frame within the ranges. Cameras and videos give them, and calibration photos seldom hold one.

A symmetric range holds zero by itself. Centring, smoothing and the search for ranges give up that room.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxq.data.batch import Batch
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.numerics.channels import ChannelStatistics
from onnxq.passes.collect import StatisticsProbe, Watched
from onnxq.refine.statistics import RefinementStatistics, by_channel
from onnxq.runtime.session import Runtime

_COLOUR_CHANNELS = (1, 3, 4)
_MOST_WIDENING = 4  # a frame that goes further, as through a logarithm, would cost all other samples too much


def black_frame(batch: Batch, input_ranges: Mapping[str, tuple[float, float]]) -> Batch | None:
    """The batch with its images all zero, where the data is never negative, so that zero is black."""
    images = [
        name for name, values in batch.feed.items() if _is_image(values) and input_ranges.get(name, (-1,))[0] >= 0
    ]
    return replace(batch, feed=batch.feed | {x: np.zeros_like(batch.feed[x]) for x in images}) if images else None


def inner_values(model: Model, watched: Watched, frame: Batch, runtime: Runtime) -> dict[str, Array]:
    """What the watched tensors hold for a frame, or nothing if the model cannot take it."""
    with suppress(Error, MemoryError):  # made-up values may ask for any size
        for _, values in StatisticsProbe(model, watched, magnitudes=False).stream(
            [frame], runtime, "", optimized=False
        ):
            return {name: one for name, one in values.items() if one.size}
    return {}


def is_within_reach(values: Mapping[str, Array], measured: RefinementStatistics) -> bool:
    """Whether a frame's values are finite, and near enough to the data's to make room for them."""
    histograms = measured.statistics.histograms
    return all(largest_magnitude(x) <= _MOST_WIDENING * histograms[name].amax for name, x in values.items())


def make_room(values: Mapping[str, Array], measured: RefinementStatistics, axes: Mapping[str, tuple[int, int]]) -> None:
    """Count a frame's values in the histograms and the channels' peaks. It is no sample, so no mean or tail moves."""
    for name, one in values.items():
        if (channels := measured.channels.get(name)) is not None:
            measured.statistics.histograms[name].add(one)
            peaks = ChannelStatistics.of(by_channel(one, *axes.get(name, (-1, 1))), with_moments=False).peaks
            channels.peaks = (
                np.maximum(channels.peaks, peaks) if peaks.shape[2] == channels.peaks.shape[2] else channels.peaks
            )


def _is_image(values: object) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fu" or values.ndim < 4:
        return False
    return any(values.shape[axis] in _COLOUR_CHANNELS for axis in (1, -3, -1))
