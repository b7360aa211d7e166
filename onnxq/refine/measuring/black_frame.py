"""Keeping a black frame within the ranges. Cameras and videos give them, and calibration photos seldom hold one.

A symmetric range holds zero by itself. Centring, smoothing and the search for ranges give up that room.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array, largest_magnitude
from onnxq.numerics.channels import ChannelStatistics
from onnxq.passes.collect import StatisticsProbe, Watched
from onnxq.refine.measuring.layer_inputs import ONE_CHANNEL, ChannelLayout
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.runtime.ort_backends import Runtime

_MOST_WIDENING = 4  # a frame that goes further, as through a logarithm, would cost all other samples too much


def black_frame(batch: Batch, samples: Samples) -> Batch | None:
    """The batch with its images set to zero, or None if it has none. Zero is black only if no value is negative."""
    ranges = samples.profile.ranges
    never_negative = [name for name in samples.image_inputs(batch) if name in ranges and ranges[name][0] >= 0]
    black = {name: np.zeros_like(batch.feed[name]) for name in never_negative}
    return replace(batch, feed=batch.feed | black) if black else None


def inner_values(model: Model, watched: Watched, frame: Batch, runtime: Runtime) -> dict[str, Array]:
    """What the watched tensors hold for a frame, or nothing if the model cannot take it."""
    with suppress(Error, MemoryError):  # made-up values may ask for any size
        probe = StatisticsProbe(model, watched, magnitudes=False)
        for _, by_tensor in probe.stream([frame], runtime, "", optimized=False):
            return {name: values for name, values in by_tensor.items() if values.size}
    return {}


def is_within_reach(frame_values: Mapping[str, Array], measured: RefinementStatistics) -> bool:
    """Whether a frame's values are finite, and near enough to the data's to make room for them."""
    histograms = measured.statistics.histograms
    return all(
        largest_magnitude(values) <= _MOST_WIDENING * histograms[name].amax for name, values in frame_values.items()
    )


def make_room(
    frame_values: Mapping[str, Array], measured: RefinementStatistics, layouts: Mapping[str, ChannelLayout]
) -> RefinementStatistics:
    """Count a frame's values in the histograms and the channels' peaks. It is no sample, so no mean or tail moves."""
    for name, values in frame_values.items():
        channels = measured.channels.get(name)
        if channels is None:
            continue
        measured.statistics.histograms[name].add(values)
        by_channel = layouts.get(name, ONE_CHANNEL).split(values)
        peaks = ChannelStatistics.of(by_channel, with_moments=False).peaks
        if peaks.shape[2] == channels.peaks.shape[2]:
            channels.peaks = np.maximum(channels.peaks, peaks)
    return measured
