"""Choosing factors and shifts again, for a tensor that gets per-token scales, a rotation, or both.

With a scale for each token, a channel's rare peak no longer sets the step of every row, and a rotation spreads peaks
over a block. So channels are balanced by their usual size, and each candidate is priced on a sample of real rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.per_token import LEAST_ROW_SCALE, OFFSETS
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.hadamard import rotated
from onnxq.refine.regions import Region
from onnxq.refine.smoothing import InputForm, NoiseModel, Sink, best_form

FEWEST_ROWS = 24
_POWERS = ((0.5, 0.25), (0.5, 0.0), (0.75, 0.125))
_TALLEST_PEAK, _MOST_EXCESS = 1.5, 1e3  # the first is in peaks of the median channel
_FLOOR = 0.01  # of the median channel's variance or gain
_LONGEST_ROW = 4  # times the median row
_UNSEEN_HEADROOM = 1.3  # of a whole tensor's peak, over that of these rows
_OFFSET_GAIN = 1.26  # it must gain 1 dB, for the nodes that it adds
_INSERTED_GAIN = 1.02  # for a Mul or an Add, which joins the nodes that these forms add anyway


def row_form(
    region: Region,
    sinks: list[Sink],
    channels: ChannelStatistics,
    rows: Array,
    noise_model: NoiseModel,
    block: int | None,
    per_token: bool,
) -> InputForm:
    """The best factors and shifts with this rotation, and with or without per-token scales."""
    pricing, forms, weights = _Pricing(sinks, noise_model, block, per_token), [], row_weights(rows)
    gains = floored(np.sum([sink.gains / sink.signal for sink in sinks], 0))
    for shifts in (None, np.average(rows, 0, weights**2).astype(np.float32)):
        centre = np.float32(0) if shifts is None else shifts
        centred = (rows - centre) * weights[:, None] if per_token else rows - centre
        sizes = np.sqrt(floored(channels.variance + np.square(channels.mean - centre)))
        peaks = np.maximum(channels.peaks[0, 0] - centre, channels.peaks[1, 0] + centre)
        candidates = (np.ones(len(sizes), np.float32), *_candidates(sizes, peaks, gains))
        for index, form in enumerate(pricing.forms(centred, candidates)):
            forms.append(replace(form, factors=form.factors if index else None, shifts=shifts))
    return best_form(region, forms, _INSERTED_GAIN)


def _candidates(sizes: Array, peaks: Array, gains: Array) -> Iterator[Array]:
    """size ** a / gain ** b, alone and with more for the channels whose peaks would still stand out."""
    for size_power, gain_power in _POWERS:
        factors = sizes**size_power / gains**gain_power
        excess = (peaks / factors / max(_TALLEST_PEAK * np.median(peaks / factors), 1e-300)).clip(1, _MOST_EXCESS)
        for one in (factors, factors * excess) if excess.max() > 1 else (factors,):
            # The typical channel keeps its size, so that the tensor stays as easy for FP16 as it was.
            yield (one / np.exp(np.log(one).mean())).astype(np.float32)


def floored(squares: Array) -> Array:
    """A channel that is silent in these samples may not be in others."""
    return squares + _FLOOR * np.median(squares) + 1e-6 * squares.mean() + 1e-300


def row_weights(rows: Array) -> Array:
    """What shortens the few huge rows, such as a decoder's first token. Only their relative error matters."""
    lengths = np.linalg.norm(rows.astype(np.float64), axis=1)
    longest = _LONGEST_ROW * np.median(lengths[lengths > 0]) if lengths.any() else 1
    return (longest / np.maximum(lengths, longest)).astype(np.float32)


@dataclass(frozen=True)
class _Pricing:
    sinks: list[Sink]
    noise_model: NoiseModel
    block: int | None
    per_token: bool

    def forms(self, rows: Array, candidates: Iterable[Array]) -> Iterator[InputForm]:
        """The form with each of these factors, and with the offset that suits them best."""
        model, activity = self.noise_model, 1 if self.block else np.count_nonzero(rows, 0) / len(rows)
        for factors in candidates:
            scaled = self._rotated(rows / factors)
            variance, per_step, from_weights = scaled.var(0).sum(dtype=np.float64), 0.0, 0.0
            for sink in self.sinks:
                per_step += float((sink.gains * activity) @ np.square(factors, dtype=np.float64)) / 12 / sink.signal
                largest = np.abs(self._rotated(sink.priced_rows * factors)).max(1).astype(np.float64)
                squares = largest.max() ** 2 if model.per_tensor_weights else np.square(largest) @ sink.output_shares
                from_weights += (
                    float(model.weight_noise * variance * squares) / model.weight_levels**2 / 12 / sink.signal
                )
            noises = {offset: float(np.mean(x**2)) * per_step + from_weights for offset, x in self._steps(scaled)}
            offset = min(noises, key=lambda offset: noises[offset] * (_OFFSET_GAIN if offset else 1))
            yield InputForm(noises[offset], factors, None, self.block, self.per_token, offset)

    def _steps(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Each offset that is possible, with the rows' steps under it."""
        high, low, levels = rows.max(1).astype(np.float64), -rows.min(1), self.noise_model.activation_levels
        if not self.per_token:
            yield 0, _UNSEEN_HEADROOM * np.maximum(high, low).max(keepdims=True) / levels
        for offset in (0, *OFFSETS) if self.per_token else ():
            yield offset, np.maximum(np.maximum(high, LEAST_ROW_SCALE) / (levels + offset), low / (levels - offset))

    def _rotated(self, values: Array) -> Array:
        return rotated(values, self.block) if self.block else values
