"""Choosing a region's factors and shifts: smoothing, cross-layer equalization and centring.

A channel with a small range wastes most of the shared levels, and a factor mends that at the cost of spreading the next
layer's weights. Each candidate is priced by the noise that both roundings would add to that layer's output.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.half import nearest_half
from onnxq.refine.regions import Region

# A ReLU's channel can be nearly silent in every sample seen and loud in the next, so its range is trusted less.
_STRENGTHS, _SPARSE_STRENGTHS = (1.0, 0.75, 0.5), (0.5, 0.25)
_SPARSE_ACTIVITY = 0.9
_FLOORS = 2.0 ** np.arange(-1, 4.1, 0.5)
_WIDEST_SPREAD = 1e3
_PRICED_OUTPUTS, _COARSEST_OUTPUTS = 48, 24
# What must be gained in a region's own noise: any gain where it folds, and 1 dB for each node that is added.
_FOLDED_GAIN, _INSERTED_GAIN = 1.02, 1.26


@dataclass(frozen=True)
class InputForm:
    """A form in which a region's tensor could be quantized, and the noise that this is expected to give."""

    noise: float
    """In its layers' outputs, relative to their variance."""
    factors: Array | None = None
    shifts: Array | None = None
    block: int | None = None
    """Of a rotation."""
    per_token: bool = False
    offset: int = 0
    """Of the per-token scales, in levels."""


@dataclass(frozen=True)
class NoiseModel:
    """What the price of a candidate depends on: the largest levels, and the weights' granularity."""

    activation_levels: float
    """The largest level over the distance between the two next to zero, as is `weight_levels`."""
    weight_levels: float
    per_tensor_weights: bool
    weight_noise: float
    """The share of the weights' rounding noise that is expected to reach the output."""
    relative_noise: float = 0.0
    """That of a floating-point format. Factors cannot lower it, and centring can."""


class Sink:
    """A layer that reads a region, with what pricing needs of its weight."""

    def __init__(self, layer: Layer, channels: ChannelStatistics) -> None:
        matrices = as_matrices(layer, layer.weight)
        self.gains = np.einsum("goik,goik->gi", matrices, matrices).reshape(-1).astype(np.float64) / matrices.shape[1]
        """How much of each input channel's noise reaches an output."""
        self.signal = max(float(self.gains @ channels.variance), 1e-300)
        outputs, self.output_shares = _priced_outputs(matrices)
        matrices = matrices[:, outputs]
        self.priced_rows = matrices[0, :, :, 0]
        """For a product, the weights of the outputs that stand for all, each for its share of them."""
        self.name, self._groups, self._kernel = layer.data.name, layer.groups, matrices.shape[3]
        self._largest, self._activity = np.abs(matrices).max(3), channels.activity
        self._mean, self._variance = channels.mean, channels.variance.reshape(layer.groups, -1)

    def relative_noise(self, shifts: Array | None, noise_model: NoiseModel) -> float:
        """What a floating-point format adds to `noise`, in proportion to the squares of both operands."""
        offsets = self._mean if shifts is None else self._mean - shifts
        return noise_model.relative_noise * (1 + noise_model.weight_noise + self.gains @ offsets**2 / self.signal)

    def noise(self, ranges: Array, factors: Array, noise_model: NoiseModel) -> float:
        """The rounding noise in the layer's output under these factors, relative to the output's variance."""
        step = (ranges / factors).max() / noise_model.activation_levels
        from_inputs = step**2 * (self.gains * self._activity) @ factors**2
        grouped = factors.reshape(self._groups, -1)
        largest = (self._largest * grouped[:, None].astype(np.float32)).max(2)
        steps = largest.astype(np.float64) / noise_model.weight_levels
        squares = steps.max() ** 2 if noise_model.per_tensor_weights else np.square(steps) @ self.output_shares
        from_weights = (squares * self._kernel * (self._variance / grouped**2).sum(1)).sum()
        return float(from_inputs + noise_model.weight_noise * from_weights) / 12 / self.signal


def _priced_outputs(matrices: Array) -> tuple[Array, Array]:
    """Some outputs, and the share of all that each stands for. A few with huge weights can have most of the noise."""
    order = np.argsort(-np.maximum(matrices.max((0, 2, 3)), -matrices.min((0, 2, 3))), kind="stable")
    coarsest, rest = order[:_COARSEST_OUTPUTS], order[_COARSEST_OUTPUTS:]
    stride = max(len(rest) // _PRICED_OUTPUTS, 1)
    some = rest[stride // 2 :: stride]
    counts = np.append(np.ones(len(coarsest)), np.full(len(some), len(rest) / max(len(some), 1)))
    return np.append(coarsest, some), counts / len(order)


def sinks_of(region: Region, channels: Mapping[str, ChannelStatistics]) -> list[Sink]:
    """A region's quantized layers, or none if its statistics cannot be used."""
    known = _statistics_of(region, channels)
    if not all(one.is_finite and one.sums.shape[1] == region.channels and one.peaks.any() for one in known.values()):
        return []
    layers = [layer for layer in region.sinks if layer.data.name in known and region.anchor.name in known]
    return [Sink(layer, known[layer.data.name]) for layer in layers]


def static_form(
    region: Region, sinks: list[Sink], channels: Mapping[str, ChannelStatistics], noise_model: NoiseModel
) -> InputForm:
    """The best factors and shifts under one scale for the whole tensor."""
    known, forms = _statistics_of(region, channels), []
    for centred in (False, True) if region.can_shift else (False,):
        ends = {name: _ends(one, noise_model, centred) for name, one in known.items()}
        ranges = {name: both.max(0) for name, both in ends.items()}
        shifts = None
        if centred:
            high, negated_low = ends[region.anchor.name]
            middle = known[region.anchor.name].mean if noise_model.relative_noise else (high - negated_low) / 2
            shifts, ranges[region.anchor.name] = (
                middle.astype(np.float32),
                np.maximum(high - middle, negated_low + middle),
            )
        relative = sum(sink.relative_noise(shifts, noise_model) for sink in sinks)
        for factors in (None, *_candidates(ranges, known, sinks)):
            applied = np.ones(region.channels) if factors is None else factors
            noise = relative + sum(sink.noise(ranges[sink.name], applied, noise_model) for sink in sinks)
            forms.append(InputForm(noise, None if factors is None else factors.astype(np.float32), shifts))
    # With a floating-point format, small gains were found to turn into losses at the outputs.
    return best_form(region, forms, folded_gain=_INSERTED_GAIN if noise_model.relative_noise else _FOLDED_GAIN)


def held_out_clipping(
    form: InputForm, sinks: list[Sink], channels: ChannelStatistics, noise_model: NoiseModel
) -> float:
    """The noise that each channel's largest value would add, had it been missing from the data that set the range."""
    if channels.peaks.shape[1] < 2:
        return 0.0
    others = _ends(replace(channels, peaks=channels.peaks[:, 1:]), noise_model, form.shifts is not None)
    excess = np.square(np.maximum(channels.peaks[:, 0] - others, 0), dtype=np.float64).sum(0)
    return sum(float(sink.gains @ excess) / sink.signal for sink in sinks) / channels.positions


def best_form(
    region: Region, forms: Iterable[InputForm], inserted_gain: float = _INSERTED_GAIN, folded_gain: float = _FOLDED_GAIN
) -> InputForm:
    """The form with the least noise, where factors and shifts must each pay for themselves."""
    for_factors = folded_gain if region.folds else inserted_gain
    for_shifts = for_factors if region.can_shift else inserted_gain
    return min(
        forms, key=lambda x: x.noise * for_factors ** (x.factors is not None) * for_shifts ** (x.shifts is not None)
    )


def _statistics_of(region: Region, channels: Mapping[str, ChannelStatistics]) -> dict[str, ChannelStatistics]:
    return {x.name: channels[x.name] for x in region.tensors or [region.anchor] if x.name in channels}


def exact_in_half(form: InputForm) -> InputForm:
    """With the factors and shifts that an FP16 Mul and Add hold, since the next layer must undo those numbers."""
    factors = None if form.factors is None else 1 / nearest_half(1 / form.factors)
    return replace(form, factors=factors, shifts=None if form.shifts is None else nearest_half(form.shifts))


def _ends(channels: ChannelStatistics, noise_model: NoiseModel, centred: bool) -> Array:
    """Each channel's peaks, with the headroom at which less clipping of unseen samples equals more rounding."""
    peaks, tails = channels.peaks[:, 0], channels.tails
    levels = noise_model.activation_levels * (2 if centred else 1)
    rounding = channels.activity * channels.positions * (peaks.sum(0) + tails) / (12 * levels**2)
    return peaks + tails * np.log(np.maximum(channels.clipped_together * tails / np.maximum(rounding, 1e-300), 1))


def _candidates(
    ranges: Mapping[str, Array], channels: Mapping[str, ChannelStatistics], sinks: list[Sink]
) -> list[Array]:
    """SmoothQuant's factors, range ** strength, alone and with a floor: max(range ** strength, h * preferred).

    `preferred` is (variance / gain) ** 0.25, the shape that adds the least noise from the weights' rounding.
    """

    def relative(values: Array) -> Array:
        return values / max(values.mean(), 1e-300) + 1e-6

    spread = np.max([values / max(values.max(), 1e-300) for values in ranges.values()], 0).clip(1 / _WIDEST_SPREAD)
    variance = sum(relative(one.variance) for one in channels.values())
    preferred = np.asarray(variance / sum(relative(sink.gains) for sink in sinks)) ** 0.25
    is_sparse = min(one.activity.mean() for one in channels.values()) < _SPARSE_ACTIVITY
    found = []
    for strength in _SPARSE_STRENGTHS if is_sparse else _STRENGTHS:
        powers = spread**strength
        floor = preferred * np.median(powers) / np.median(preferred)
        found += [powers, *(np.maximum(powers, floor * height) for height in _FLOORS)]
    # The typical channel keeps its size, so that the tensor stays as easy for FP16 as it was.
    return [factors / np.exp(np.log(factors).mean()) for factors in found]
