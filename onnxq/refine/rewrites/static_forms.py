"""Choosing a region's factors and shifts under one static scale: smoothing, cross-layer equalization and centring.

A channel with a small range wastes most of the shared levels, and a factor mends that at the cost of spreading the next
layer's weights. Each form is priced by the noise that both roundings would add to that layer's output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.refine.rewrites.pricing import InputForm, NoiseModel, Sink, best_form, normalized, statistics_of
from onnxq.refine.rewrites.regions import Region


@dataclass(frozen=True)
class SmoothingConstants:
    """The tuned constants of smoothing and centring."""

    strengths: tuple[float, ...] = (1.0, 0.75, 0.5, 0.25)
    """The powers of a channel's range that are tried as its factor. At 1, all the channels get the same range."""
    floor_octaves: tuple[float, ...] = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0)
    """The heights of the floors that are tried under the factors, in octaves above the median factor."""
    widest_spread: float = 1e3
    """No channel's range counts as more than this many times smaller than the largest."""
    inserted_gain: float = 1.26
    """The ratio by which each added Mul or Add must lower the region's noise, to pay for its time. It is 1 dB."""
    own_kernel_gain: float = 1.6
    """The same where each node is a kernel of its own. It is 2 dB."""
    gate_gain: float = 4.0
    """The same for the integer Mul before a hard gate, which is several times slower than a float one. It is 6 dB."""


CONSTANTS = SmoothingConstants()


def static_form(
    region: Region, sinks: list[Sink], channels: Mapping[str, ChannelStatistics], noise_model: NoiseModel
) -> InputForm:
    """The best factors and shifts under one scale for the whole tensor."""
    known = statistics_of(region, channels)
    forms = list(_forms(region, sinks, known, noise_model, centred=False))
    if region.can_shift:
        forms += _forms(region, sinks, known, noise_model, centred=True)
    if noise_model.relative_noise:
        # With a floating-point format, small gains were found to turn into losses at the outputs.
        return best_form(region, forms, CONSTANTS.inserted_gain, folded_gain=CONSTANTS.inserted_gain)
    if region.gates:
        return best_form(region, forms, CONSTANTS.gate_gain)
    if noise_model.pays_for_each_node:
        return best_form(region, forms, CONSTANTS.own_kernel_gain)
    return best_form(region, forms, CONSTANTS.inserted_gain)


def _forms(
    region: Region, sinks: list[Sink], known: Mapping[str, ChannelStatistics], noise_model: NoiseModel, centred: bool
) -> Iterator[InputForm]:
    """The form with no factors, and one with each set of factors that is tried.

    A channel can be quiet in all the samples seen, and loud in the next. So each form is also made without every
    channel's loudest run, and is charged for what it would then have clipped of that.
    """
    anchor = region.anchor.name
    without_loudest = {name: statistics.without_loudest() for name, statistics in known.items()}
    seen = _Ranges.of(known, anchor, noise_model, centred)
    held_out = _Ranges.of(without_loudest, anchor, noise_model, centred)
    relative_noise = sum(sink.relative_noise(seen.shifts, noise_model) for sink in sinks)

    def noise(factors: Array, held_out_factors: Array) -> float:
        rounding = sum(sink.noise(seen.ranges[sink.input_name], factors, noise_model) for sink in sinks)
        clipping = sum(held_out.clipping(sink, known[sink.input_name], held_out_factors) for sink in sinks)
        return relative_noise + rounding + clipping

    ones = np.ones(region.channels)
    yield InputForm(noise(ones, ones), None, seen.shifts)
    all_factors = _factors_to_try(seen.ranges, known, sinks)
    for factors, held_out_factors in zip(all_factors, _factors_to_try(held_out.ranges, known, sinks), strict=True):
        yield InputForm(noise(factors, held_out_factors), factors.astype(np.float32), seen.shifts)


@dataclass(frozen=True)
class _Ranges:
    """How far each channel of a region's tensors reaches from zero, or for the anchor from its shift."""

    ranges: dict[str, Array]
    anchor: str
    shifts: Array | None

    @staticmethod
    def of(known: Mapping[str, ChannelStatistics], anchor: str, noise_model: NoiseModel, centred: bool) -> "_Ranges":
        ends = {name: _ends(statistics, noise_model, centred) for name, statistics in known.items()}
        ranges = {name: both_ends.max(0) for name, both_ends in ends.items()}
        if not centred:
            return _Ranges(ranges, anchor, None)
        high, negated_low = ends[anchor]
        middle = known[anchor].mean if noise_model.relative_noise else (high - negated_low) / 2
        ranges[anchor] = np.maximum(high - middle, negated_low + middle)
        return _Ranges(ranges, anchor, middle.astype(np.float32))

    def clipping(self, sink: Sink, channels: ChannelStatistics, factors: Array) -> float:
        """The noise in a sink's output from the peaks in `channels` that one scale for these ranges would clip."""
        limits = factors * (self.ranges[sink.input_name] / factors).max()
        peaks = channels.peaks[:, 0]
        if self.shifts is not None and sink.input_name == self.anchor:
            peaks = peaks - np.stack([self.shifts, -self.shifts])
        excess = np.square(np.maximum(peaks - limits, 0), dtype=np.float64).sum(0)
        return channels.clipped_together * float(sink.gains @ excess) / sink.signal / channels.positions


def _ends(channels: ChannelStatistics, noise_model: NoiseModel, centred: bool) -> Array:
    """[2, channels]: each channel's maximum and negated minimum, with headroom for unseen samples.

    The headroom is where more of it would add as much rounding noise as it saves in clipping.
    """
    peaks = channels.peaks[:, 0]
    tails = channels.tails
    levels = noise_model.activation_levels * (2 if centred else 1)
    rounding = channels.activity * channels.positions * (peaks.sum(0) + tails) / (12 * levels**2)
    clipping_to_rounding = channels.clipped_together * tails / np.maximum(rounding, 1e-300)
    return peaks + tails * np.log(np.maximum(clipping_to_rounding, 1))


def _factors_to_try(
    ranges: Mapping[str, Array], channels: Mapping[str, ChannelStatistics], sinks: list[Sink]
) -> Iterator[Array]:
    """SmoothQuant's factors, range ** strength, alone and with a floor: max(range ** strength, height * preferred).

    `preferred` is (variance / gain) ** 0.25, the shape that adds the least noise from the weights' rounding.
    """
    shares_of_largest = [values / max(values.max(), 1e-300) for values in ranges.values()]
    spread = np.max(shares_of_largest, 0).clip(1 / CONSTANTS.widest_spread)
    variance = sum(_relative_to_mean(statistics.variance) for statistics in channels.values())
    gain = sum(_relative_to_mean(sink.gains) for sink in sinks)
    preferred = np.asarray(variance / gain) ** 0.25
    heights = 2.0 ** np.array(CONSTANTS.floor_octaves)
    for strength in CONSTANTS.strengths:
        powers = spread**strength
        yield normalized(powers)
        floor = preferred * np.median(powers) / np.median(preferred)
        for height in heights:
            yield normalized(np.maximum(powers, floor * height))


def _relative_to_mean(values: Array) -> Array:
    return values / max(values.mean(), 1e-300) + 1e-6
