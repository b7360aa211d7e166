"""One pass over the samples that measures what the techniques need, beside the usual statistics."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.graph.linear import channel_counts
from onnxq.graph.patches import chosen_rows, sampled_patches
from onnxq.graph.per_token import row_scaling
from onnxq.graph.twins import twin_inputs, twin_layers
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.histogram import Histogram, Statistics
from onnxq.numerics.moments import Moments
from onnxq.passes.collect import StatisticsProbe, watched_by
from onnxq.passes.plan import Plan
from onnxq.refine.measuring.layer_inputs import ONE_CHANNEL, ChannelLayout, input_key, tunable_layers
from onnxq.refine.measuring.relevance import Relevance
from onnxq.refine.measuring.rows import rounded_at_random
from onnxq.runtime.crossing import Writer
from onnxq.runtime.ort_backends import Runtime


@dataclass(frozen=True)
class SamplingConstants:
    """How much of the data a pass looks at, and how much memory it may use."""

    variance_samples: int = 32
    """A channel's mean and variance are from this many samples, which is enough where they only guide a choice."""
    kept_rows: int = 512
    """How many rows of each tensor are kept."""
    least_moment_rows: int = 1024
    """The mean and covariance of a layer's input are from at least this many rows."""
    moment_rows_per_input: int = 4
    """They are also from at least this many rows for each input in a block of the covariance."""
    waiting_bytes: int = 1 << 26
    """Rows are multiplied in bulk when they fill this, as BLAS keeps the cores busy for a while after each call."""
    widest_covariance: int = 1536
    """A layer with more inputs gets a covariance in diagonal blocks, so that its cost grows only as its weight does."""
    narrowest_covariance: int = 128
    """A grouped convolution has a block for each group. Those are narrower, to cost no more together, down to this."""


CONSTANTS = SamplingConstants()


@dataclass(frozen=True)
class StatisticsRequest:
    """What a pass is to measure."""

    layouts: Mapping[str, ChannelLayout]
    """By tensor, for those whose channels are known."""
    relevance: Relevance
    runs: int
    """How many runs the data has, before any are joined."""
    with_rows: Container[str]
    """The tensors of which a sample of rows is wanted."""
    is_first: bool = False
    """The first pass comes before any rewrite, so the moments of the layers' inputs would be of no use."""
    covariances: bool = False
    magnitudes: bool = False


@dataclass
class RefinementStatistics:
    """What a pass measured: histograms, each channel's ranges, and the moments of the layers' inputs."""

    statistics: Statistics = field(default_factory=Statistics)
    """The statistics of the positions that reach the outputs."""
    everywhere: Statistics | None = None
    """The statistics of all positions, if some do not reach the outputs. Only the first pass has them."""
    channels: dict[str, ChannelStatistics] = field(default_factory=dict)
    rows: dict[str, list[Array]] = field(default_factory=dict)
    """A bounded sample of each tensor's positions."""
    moments: dict[str, Moments] = field(default_factory=dict)
    """By `input_key`."""

    @property
    def at_all_positions(self) -> Statistics:
        """The statistics that textbook calibration goes by, padding and all."""
        return self.everywhere or self.statistics

    def merge(self, other: "RefinementStatistics") -> None:
        self.statistics.merge(other.statistics)
        if other.everywhere is not None:
            self.everywhere = self.everywhere or Statistics()
            self.everywhere.merge(other.everywhere)
        for name, rows in other.rows.items():
            self.rows.setdefault(name, []).extend(filter(len, rows))
        for name, channels in other.channels.items():
            if name not in self.channels:
                self.channels[name] = channels
            elif self.channels[name].sums.shape == channels.sums.shape:
                self.channels[name].merge(channels)
        for key, moments in other.moments.items():
            if key not in self.moments:
                self.moments[key] = moments
            else:
                self.moments[key].merge(moments)

    def pool_twins(self, model: Model) -> "RefinementStatistics":
        """Give both inputs of each pair of twins the statistics of the two together, so that they are fitted alike."""
        pairs = twin_inputs(model)
        for statistics in filter(None, (self.statistics, self.everywhere)):
            _pool(statistics.histograms, pairs, Histogram.merge)
        _pool(self.channels, pairs, ChannelStatistics.merge)
        _pool(self.rows, pairs, list.extend)
        keys = dict.fromkeys((input_key(first), input_key(second)) for first, second in twin_layers(model))
        _pool(self.moments, keys, Moments.merge)
        return self

    @np.errstate(over="ignore", invalid="ignore")
    def flush(self) -> None:
        """Multiply the waiting rows into the moments."""
        for moments in self.moments.values():
            moments.flush()


def _pool(measured: dict[str, Any], pairs: Iterable[tuple[str, str]], merge: Callable[[Any, Any], None]) -> None:
    """A tensor that has no entry is in a branch that no sample reached, and gets none."""
    for first, second in pairs:
        if first in measured and second in measured and measured[first] is not measured[second]:
            merge(measured[first], measured[second])
            measured[second] = measured[first]


def collect_for_refinement(
    model: Model,
    plan: Plan,
    request: StatisticsRequest,
    batches: Iterable[Batch],
    runtime: Runtime,
    keep: Writer | None = None,
) -> RefinementStatistics:
    """The requested statistics of all the batches. If the model is a section, `keep` takes its outputs."""
    probe = _RefinementProbe(model, plan, request)
    passed_on = [tensor.name for tensor in model.graph.outputs] if keep else []
    for name in passed_on:
        probe.watch(("output", name), probe.tensors[name])

    def digest(batch: Batch, values: dict[Any, Array]) -> tuple[RefinementStatistics, dict[str, Array]]:
        return probe.summarize(batch, values), {name: values["output", name] for name in passed_on}

    result = RefinementStatistics(Statistics.empty(plan.sites))
    waiting_bytes = 0
    for summary, outputs in probe.digests(batches, runtime, "calibrating", digest, request.runs):
        if keep:
            keep(outputs)
        waiting_bytes += sum(rows.nbytes for moments in summary.moments.values() for rows in moments.waiting)
        result.merge(summary)
        if waiting_bytes > CONSTANTS.waiting_bytes:
            waiting_bytes = 0
            result.flush()
    result.flush()
    return result


class _RefinementProbe(StatisticsProbe):
    """The model with the inputs of all its quantized layers as outputs."""

    def __init__(self, model: Model, plan: Plan, request: StatisticsRequest) -> None:
        # A tensor with per-token scales needs no range. Its layers' errors count at the size that the rows had.
        self._undivided = _undivided_tensors(model, plan)
        watched = {name: readers for name, readers in watched_by(plan).items() if name not in self._undivided}
        super().__init__(model, watched, request.magnitudes)
        for name, source in self._undivided.items():
            self.watch(name, self.tensors[source], self.home(name))
        float_inputs = _float_input_readers(plan)
        for name, readers in float_inputs.items():
            self.watch(name, self.tensors[name], self.home(name, readers))

        self._request = request
        self._names = list(plan.inputs)
        all_readers = watched | float_inputs
        self._in_subgraphs = {name for name, readers in all_readers.items() if self.home(name, readers).owner}
        self._layers: dict[str, Layer] = {}
        """The layers whose input moments are measured, by `input_key`."""
        if not request.is_first:
            layers = [layer for layer in tunable_layers(model, plan) if layer.data.name in request.layouts]
            self._layers = {input_key(layer): layer for layer in layers}

    @np.errstate(over="ignore", invalid="ignore")  # a summary that is not finite is not used
    def summarize(self, batch: Batch, values: dict[Any, Array]) -> RefinementStatistics:
        """The requested statistics of one batch."""
        request = self._request
        relevant = {name: request.relevance.select(name, values[name], batch) for name in self._names}
        result = RefinementStatistics(self.statistics(batch, values | relevant))
        if request.relevance and request.is_first:
            result.everywhere = self.statistics(batch, values)

        random = np.random.default_rng(batch.position)
        portion = batch.run_count / request.runs  # this batch's share of the data
        for name, selected in relevant.items():
            if selected.size and name not in self._undivided:
                by_channel = request.layouts.get(name, ONE_CHANNEL).split(selected)
                with_moments = batch.position < CONSTANTS.variance_samples or name in self._in_subgraphs
                result.channels[name] = ChannelStatistics.of(by_channel, with_moments)
                if name in request.with_rows and name in request.layouts:
                    count = rounded_at_random(CONSTANTS.kept_rows * portion, random)
                    result.rows[name] = [_sampled_rows(by_channel, count, random)]
        for key, layer in self._layers.items():
            data = relevant[layer.data.name]
            if data.size:
                rows = self._moment_rows(layer, data, portion, random)
                result.moments[key] = Moments(layer.groups, self._block(layer), waiting=[rows])
        return result

    def _block(self, layer: Layer) -> int:
        return _covariance_width(layer) if self._request.covariances else 0

    def _moment_rows(self, layer: Layer, data: Array, portion: float, random: np.random.Generator) -> Array:
        """This batch's part of the rows that the layer's moments are taken from. For a Conv, they are patches."""
        total = max(CONSTANTS.least_moment_rows, CONSTANTS.moment_rows_per_input * self._block(layer))
        count = rounded_at_random(total * portion, random)
        if layer.node.op == "Conv":
            return sampled_patches(layer, data, count, random)
        by_channel = ChannelLayout(-1, channel_counts(layer)[0]).split(data)
        return _sampled_rows(by_channel, count, random)


def _undivided_tensors(model: Model, plan: Plan) -> dict[str, str]:
    """For each input with per-token scales, the tensor that holds its rows before they are divided."""
    scalings = {layer.data.name: row_scaling(layer.node) for layer in plan.quantized_layers(model)}
    return {name: scaling.rows.name for name, scaling in scalings.items() if scaling}


def _float_input_readers(plan: Plan) -> dict[str, list[str]]:
    """The tensors that only weight-only layers read, each with those layers."""
    return {name: [site.node for site in sites] for name, sites in plan.float_inputs.items() if name not in plan.sites}


def covariance_bytes(layer: Layer) -> int:
    """At most how large the covariance of a layer's input is."""
    return layer.weight.itemsize * layer.groups * _inputs_per_output(layer) * _covariance_width(layer)


def _covariance_width(layer: Layer) -> int:
    """That of the widest diagonal block."""
    widest = max(int(CONSTANTS.widest_covariance / layer.groups**0.5), CONSTANTS.narrowest_covariance)
    return min(_inputs_per_output(layer), widest)


def _inputs_per_output(layer: Layer) -> int:
    return layer.weight[0].size if layer.node.op == "Conv" else channel_counts(layer)[0]


def _sampled_rows(by_channel: Array, count: int, random: np.random.Generator) -> Array:
    """Some rows of values that are given as [before, channels, after]."""
    after_size = by_channel.shape[2]
    chosen = chosen_rows(len(by_channel) * after_size, count, random)
    before, after = np.divmod(chosen, after_size)
    return by_channel[before, :, after]
