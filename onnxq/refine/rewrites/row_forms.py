"""Choosing factors and shifts again, for a tensor that gets per-token scales, a rotation, or both.

With a scale for each token, a channel's rare peak no longer sets the step of every row, and a rotation spreads peaks
over a block. So channels are balanced by their usual size, and each form is priced on a sample of real rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.per_token import LEAST_ROW_SCALE, OFFSETS
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.hadamard import rotated
from onnxq.refine.measuring.rows import floored, row_weights
from onnxq.refine.rewrites.pricing import InputForm, NoiseModel, Sink, best_form, normalized, total_gains
from onnxq.refine.rewrites.regions import Region


@dataclass(frozen=True)
class RowFormConstants:
    """The tuned constants of the forms with per-token scales or a rotation."""

    powers: tuple[tuple[float, float], ...] = ((0.5, 0.25), (0.5, 0.0), (0.75, 0.125))
    """The pairs (a, b) that are tried in the factors size ** a / gain ** b."""
    tallest_peak: float = 1.5
    """A peak stands out if it is over this many times the median channel's. Factors that cut those are tried too."""
    most_excess: float = 1e3
    """No peak is cut by more than this."""
    unseen_headroom: float = 1.3
    """How far a whole tensor's peak is expected to lie above that of the sampled rows."""
    offset_gain: float = 1.26
    """The ratio by which an offset must lower the noise, to pay for the nodes that it adds. It is 1 dB."""
    inserted_gain: float = 1.02
    """The same for a Mul or an Add. It is small, as those join the nodes that these forms add anyway."""


CONSTANTS = RowFormConstants()


def row_form(
    region: Region,
    sinks: list[Sink],
    channels: ChannelStatistics,
    rows: Array,
    noise_model: NoiseModel,
    *,
    block: int | None,
    per_token: bool,
) -> InputForm:
    """The best factors and shifts with a rotation of this `block`, if any, and with or without per-token scales."""
    pricing = _RowPricing(sinks, noise_model, block, per_token)
    weights = row_weights(rows)
    gains = floored(total_gains(sinks))
    means = np.average(rows, 0, weights**2).astype(np.float32)
    forms = []
    for shifts in (None, means):
        centre = np.float32(0) if shifts is None else shifts
        centred = rows - centre
        if per_token:
            centred = centred * weights[:, None]
        activity = 1 if block else np.count_nonzero(centred, 0) / len(centred)  # a rotation leaves no zeros
        sizes = np.sqrt(floored(channels.variance + np.square(channels.mean - centre)))
        peaks = np.maximum(channels.peaks[0, 0] - centre, channels.peaks[1, 0] + centre)

        unscaled = pricing.form(centred, np.ones(len(sizes), np.float32), activity)
        forms.append(replace(unscaled, factors=None, shifts=shifts))
        for factors in _factors_to_try(sizes, peaks, gains):
            forms.append(replace(pricing.form(centred, factors, activity), shifts=shifts))
    return best_form(region, forms, CONSTANTS.inserted_gain)


def _factors_to_try(sizes: Array, peaks: Array, gains: Array) -> Iterator[Array]:
    """size ** a / gain ** b, alone and with more for the channels whose peaks would still stand out."""
    for size_power, gain_power in CONSTANTS.powers:
        factors = sizes**size_power / gains**gain_power
        yield normalized(factors).astype(np.float32)
        scaled_peaks = peaks / factors
        tallest = max(CONSTANTS.tallest_peak * np.median(scaled_peaks), 1e-300)
        excess = (scaled_peaks / tallest).clip(1, CONSTANTS.most_excess)
        if excess.max() > 1:
            yield normalized(factors * excess).astype(np.float32)


@dataclass(frozen=True)
class _RowPricing:
    """Prices factors on a sample of rows."""

    sinks: list[Sink]
    noise_model: NoiseModel
    block: int | None
    per_token: bool

    def form(self, rows: Array, factors: Array, activity: Array | int) -> InputForm:
        """The form with these factors and the best offset. `activity` is the share of values that are not zero."""
        scaled = self._rotated(rows / factors)
        variance = scaled.var(0).sum(dtype=np.float64)
        per_squared_step = 0.0
        from_weights = 0.0
        for sink in self.sinks:
            gain = float((sink.gains * activity) @ np.square(factors, dtype=np.float64))
            per_squared_step += gain / 12 / sink.signal
            from_weights += self._weight_noise(sink, factors, variance)
        noises = {
            offset: float(np.mean(steps**2)) * per_squared_step + from_weights
            for offset, steps in self._steps_by_offset(scaled).items()
        }

        def price(offset: int) -> float:
            return noises[offset] * CONSTANTS.offset_gain if offset else noises[offset]

        offset = min(noises, key=price)
        return InputForm(noises[offset], factors, block=self.block, per_token=self.per_token, offset=offset)

    def _weight_noise(self, sink: Sink, factors: Array, input_variance: float) -> float:
        """The noise from rounding a sink's weights, once they undo the factors and the rotation."""
        model = self.noise_model
        largest = np.abs(self._rotated(sink.priced_rows * factors)).max(1).astype(np.float64)
        squared_range = largest.max() ** 2 if model.per_tensor_weights else np.square(largest) @ sink.output_shares
        return float(model.weight_noise * input_variance * squared_range) / model.weight_levels**2 / 12 / sink.signal

    def _steps_by_offset(self, rows: Array) -> dict[int, Array]:
        """For each offset that is possible, the step of each row. Under a static scale, one step serves all."""
        high = rows.max(1).astype(np.float64)
        negated_low = -rows.min(1)
        levels = self.noise_model.activation_levels
        if not self.per_token:
            return {0: CONSTANTS.unseen_headroom * np.maximum(high, negated_low).max(keepdims=True) / levels}
        high = np.maximum(high, LEAST_ROW_SCALE)
        return {
            offset: np.maximum(high / (levels + offset), negated_low / (levels - offset)) for offset in (0, *OFFSETS)
        }

    def _rotated(self, values: Array) -> Array:
        return rotated(values, self.block) if self.block else values
