"""Predicting the noise that a form of a layer's input adds to that layer's output, and picking the best form.

Rounding to a step of size s adds noise of variance s ** 2 / 12, which is where each 12 in this package comes from.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.graph.layers import Layer
from onnxq.graph.linear import as_matrices
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.number_format import NumberFormat
from onnxq.options.settings import Settings
from onnxq.refine.rewrites.regions import Region
from onnxq.targets import target_named


@dataclass(frozen=True)
class PricingConstants:
    """The tuned constants that all the rewrites share."""

    coarsest_outputs: int = 24
    """The outputs with the largest weights are all priced, as a few of them can have most of the noise."""
    sampled_outputs: int = 48
    """About this many of the other outputs stand for the rest, which bounds the time."""
    compensated_noise: float = 0.5
    """The share of the weights' rounding noise that compensated rounding typically leaves."""
    least_column: float = 0.25
    """No column of a tied embedding table counts as having less than this share of the median column's variance."""
    folded_gain: float = 1.02
    """The ratio by which a change must lower a region's noise if it folds. That costs no time, so any gain will do."""


CONSTANTS = PricingConstants()


@dataclass(frozen=True)
class InputForm:
    """A form in which a region's tensor could be quantized, and the noise that this is expected to give."""

    noise: float
    """In its layers' outputs, relative to their variance."""
    factors: Array | None = None
    """What each channel is divided by."""
    shifts: Array | None = None
    """What is subtracted from each channel first."""
    block: int | None = None
    """The channels in each block of a rotation."""
    per_token: bool = False
    offset: int = 0
    """By how many levels per-token scales move zero down."""


UNCHANGED = InputForm(noise=0.0)
"""The form of a region that cannot be priced."""


@dataclass(frozen=True)
class NoiseModel:
    """What the price of a form depends on: the number formats, and the weights' granularity."""

    activation_levels: float
    """The largest level divided by the finest step, as is `weight_levels`."""
    weight_levels: float
    per_tensor_weights: bool
    weight_noise: float
    """The share of the weights' rounding noise that is expected to reach the output."""
    relative_noise: float
    """A floating-point format's noise, as a share of each value's square. Centring lowers it, and factors cannot."""
    pays_for_each_node: bool
    """Whether the target runs an added Mul or Add as a kernel of its own."""

    @staticmethod
    def of(weight_format: NumberFormat, settings: Settings) -> "NoiseModel":
        weight_levels = weight_format.high / weight_format.finest_step
        integer_levels = 2 ** (settings.activation_bits - 1) - 1
        return NoiseModel(
            activation_levels=weight_levels if weight_format.relative_noise else integer_levels,
            weight_levels=weight_levels,
            per_tensor_weights=settings.per_tensor_weights,
            weight_noise=1.0 if settings.refine == "fast" else CONSTANTS.compensated_noise,
            relative_noise=weight_format.relative_noise,
            pays_for_each_node=target_named(settings.target).runs_node_by_node,
        )


class Sink:
    """A layer that reads a region, with what pricing needs of its weight."""

    def __init__(self, layer: Layer, channels: ChannelStatistics, *, is_tied: bool = False) -> None:
        self.input_name = layer.data.name
        matrices = as_matrices(layer, layer.weight)  # [groups, outputs, inputs, kernel]
        self.gains = np.einsum("goik,goik->gi", matrices, matrices).reshape(-1).astype(np.float64) / matrices.shape[1]
        """How much of each input channel's noise reaches an output."""
        self.signal = max(float(self.gains @ channels.variance), 1e-300)
        """The variance of an output."""
        outputs, shares = _priced_outputs(matrices)
        priced = matrices[:, outputs]
        self.priced_rows = priced[0, :, :, 0]
        """For a Gemm or a MatMul, the weights of the outputs that stand for all."""
        self.output_shares = shares
        """The share of all the outputs that each of those stands for."""
        self._groups = layer.groups
        self._kernel_size = priced.shape[3]
        self._largest_weights = np.abs(priced).max(3)
        self._activity = channels.activity
        self._mean = channels.mean
        self._variance = channels.variance.reshape(layer.groups, -1)
        self._table_variances = None
        """If the weight is also an embedding table, the variance of each of its columns."""
        if is_tied:
            variances = self.priced_rows.var(0, np.float64)
            self._table_variances = np.maximum(variances, CONSTANTS.least_column * np.median(variances)) + 1e-300

    def noise(self, ranges: Array, factors: Array, noise_model: NoiseModel) -> float:
        """The rounding noise in the layer's output under these factors, relative to the output's variance."""
        input_step = (ranges / factors).max() / noise_model.activation_levels
        from_inputs = input_step**2 * (self.gains * self._activity) @ factors**2

        by_group = factors.reshape(self._groups, -1)
        largest = (self._largest_weights * by_group[:, None].astype(np.float32)).max(2)
        weight_steps = largest.astype(np.float64) / noise_model.weight_levels
        if noise_model.per_tensor_weights:
            squared_step = weight_steps.max() ** 2
        else:
            squared_step = np.square(weight_steps) @ self.output_shares
        input_variance = (self._variance / by_group**2).sum(1)
        from_weights = (squared_step * self._kernel_size * input_variance).sum()
        noise = float(from_inputs + noise_model.weight_noise * from_weights) / 12 / self.signal
        if self._table_variances is not None:  # the rows that are looked up have the weight's error too
            noise += float(np.mean(squared_step) * np.mean(1 / (factors**2 * self._table_variances))) / 12
        return noise

    def relative_noise(self, shifts: Array | None, noise_model: NoiseModel) -> float:
        """What a floating-point format adds to `noise`, in proportion to the squares of both operands."""
        means = self._mean if shifts is None else self._mean - shifts
        from_means = self.gains @ means**2 / self.signal
        return noise_model.relative_noise * (1 + noise_model.weight_noise + from_means)


def _priced_outputs(matrices: Array) -> tuple[Array, Array]:
    """The indices of some outputs, and the share of all the outputs that each stands for."""
    largest_weights = np.maximum(matrices.max((0, 2, 3)), -matrices.min((0, 2, 3)))
    order = np.argsort(-largest_weights, kind="stable")
    coarsest = order[: CONSTANTS.coarsest_outputs]
    rest = order[CONSTANTS.coarsest_outputs :]
    stride = max(len(rest) // CONSTANTS.sampled_outputs, 1)
    sampled = rest[stride // 2 :: stride]
    outputs_per_sample = len(rest) / max(len(sampled), 1)
    counts = np.append(np.ones(len(coarsest)), np.full(len(sampled), outputs_per_sample))
    return np.append(coarsest, sampled), counts / len(order)


def sinks_of(region: Region, channels: Mapping[str, ChannelStatistics], tied: Container[str] = ()) -> list[Sink]:
    """A region's quantized layers, or none if its statistics cannot be used."""
    known = statistics_of(region, channels)
    if region.anchor.name not in known:
        return []
    for statistics in known.values():
        if not statistics.is_finite or statistics.sums.shape[1] != region.channels or not statistics.peaks.any():
            return []
    layers = [layer for layer in region.sinks if layer.data.name in known]
    return [Sink(layer, known[layer.data.name], is_tied=layer.node.name in tied) for layer in layers]


def statistics_of(region: Region, channels: Mapping[str, ChannelStatistics]) -> dict[str, ChannelStatistics]:
    """The statistics of those of a region's tensors that were measured."""
    tensors = region.tensors or [region.anchor]
    return {tensor.name: channels[tensor.name] for tensor in tensors if tensor.name in channels}


def total_gains(sinks: Iterable[Sink]) -> Array:
    """How much of each channel's noise reaches the sinks' outputs, relative to their variance."""
    return np.sum([sink.gains / sink.signal for sink in sinks], 0)


def normalized(factors: Array) -> Array:
    """With a geometric mean of 1. The typical channel then keeps its size, so the tensor is no harder for FP16."""
    return factors / np.exp(np.log(factors).mean())


def best_form(
    region: Region, forms: Iterable[InputForm], inserted_gain: float, folded_gain: float = CONSTANTS.folded_gain
) -> InputForm:
    """The form with the least noise, where factors and shifts must each pay for themselves.

    Each must lower the noise by the ratio `folded_gain` if it folds, and by `inserted_gain` if it needs a node.
    """
    for_factors = folded_gain if region.folds and not region.gates else inserted_gain
    for_shifts = for_factors if region.can_shift else inserted_gain

    def price(form: InputForm) -> float:
        noise = form.noise
        if form.factors is not None:
            noise = noise * for_factors
        if form.shifts is not None:
            noise = noise * for_shifts
        return noise

    return min(forms, key=price)
