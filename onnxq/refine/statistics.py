"""One pass over the samples that measures what the techniques need, beside the usual statistics."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxq.data.batch import Batch
from onnxq.graph.ir import Model
from onnxq.graph.layers import CONVOLUTIONS, Layer
from onnxq.graph.linear import channel_axis, channel_counts, is_linear_map
from onnxq.graph.patches import chosen_rows, sampled_patches
from onnxq.graph.per_token import row_scaling
from onnxq.numerics.arrays import Array
from onnxq.numerics.channels import ChannelStatistics
from onnxq.numerics.histogram import Statistics
from onnxq.numerics.moments import Moments, block_size
from onnxq.passes.collect import StatisticsProbe, watched_by
from onnxq.passes.plan import Plan
from onnxq.refine.relevance import Relevance
from onnxq.runtime.session import Runtime

_MOMENT_SAMPLES = 32  # enough for a variance that only guides a choice
_KEPT_ROWS = 512  # of each tensor
_LEAST_ROWS, _ROWS_PER_INPUT = 1024, 4  # of what each layer reads
_WAITING_BYTES = 1 << 26  # rows are multiplied in bulk: BLAS keeps the cores busy for a while after each call
_COVARIANCE_BYTES = 1 << 29  # or half the model's size, if that is more


@dataclass(frozen=True)
class StatisticsRequest:
    """What a pass is to measure."""

    axes: Mapping[str, tuple[int, int]]
    """The channel axis and the channel count of each tensor that has them."""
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
    """The statistics of all positions, where some do not reach the outputs."""
    channels: dict[str, ChannelStatistics] = field(default_factory=dict)
    rows: dict[str, list[Array]] = field(default_factory=dict)
    """A bounded sample of each tensor's positions."""
    moments: dict[str, Moments] = field(default_factory=dict)
    """By `input_key`."""

    def merge(self, other: "RefinementStatistics") -> None:
        self.statistics.merge(other.statistics)
        if other.everywhere is not None:
            self.everywhere = self.everywhere or Statistics()
            self.everywhere.merge(other.everywhere)
        for name, rows in other.rows.items():
            self.rows.setdefault(name, []).extend(filter(len, rows))
        for name, channels in other.channels.items():
            known = self.channels.setdefault(name, channels)
            if known is not channels and known.sums.shape == channels.sums.shape:
                known.merge(channels)
        for name, moments in other.moments.items():
            if self.moments.setdefault(name, moments) is not moments:
                self.moments[name].merge(moments)

    @np.errstate(over="ignore", invalid="ignore")
    def flush(self) -> None:
        for moments in self.moments.values():
            moments.flush()


def input_key(layer: Layer) -> str:
    """The key of a layer's moments. Layers that see the same rows share one, as query, key and value do."""
    node = layer.node
    return f"layer {node.name}" if node.op == "Conv" else f"tensor {layer.data.name}"


def tunable_layers(model: Model, plan: Plan) -> list[Layer]:
    """The quantized layers whose inputs can be measured row by row. A Conv in a body cannot: its values come flat."""
    layers = [
        layer for layer in plan.quantized_layers(model) if is_linear_map(layer) and layer.data.name in plan.inputs
    ]
    return [x for x in layers if x.node.op not in CONVOLUTIONS or (x.node.op == "Conv" and x.node.graph is model.graph)]


def channel_axes(model: Model, plan: Plan) -> dict[str, tuple[int, int]]:
    """The channel axis and channel count of each quantized tensor whose readers agree on them."""
    layers = [
        layer for layer in plan.quantized_layers(model) if is_linear_map(layer) and layer.data.name in plan.inputs
    ]
    axes: dict[str, set[tuple[int, int]]] = {}
    for layer in layers:
        axes.setdefault(layer.data.name, set()).add((channel_axis(layer), channel_counts(layer)[0]))
    return {name: found.pop() for name, found in axes.items() if len(found) == 1}


def collect_for_refinement(
    model: Model, plan: Plan, request: StatisticsRequest, batches: Iterable[Batch], runtime: Runtime
) -> RefinementStatistics:
    """The requested statistics of all the batches."""
    probe = _RefinementProbe(model, plan, request)
    result, waiting_bytes = RefinementStatistics(Statistics.empty(plan.sites)), 0
    for one in probe.digests(batches, runtime, "calibrating", probe.summarize):
        waiting_bytes += sum(rows.nbytes for moments in one.moments.values() for rows in moments.waiting)
        result.merge(one)
        if waiting_bytes > _WAITING_BYTES:
            waiting_bytes = 0
            result.flush()
    result.flush()
    return result


class _RefinementProbe(StatisticsProbe):
    def __init__(self, model: Model, plan: Plan, request: StatisticsRequest) -> None:
        # A tensor with per-token scales needs no range. Its layers' errors count at the size that the rows had.
        scalings = {layer.data.name: row_scaling(layer.node) for layer in plan.quantized_layers(model)}
        self._undivided = {name: scaling.rows.name for name, scaling in scalings.items() if scaling}
        watched = {name: readers for name, readers in watched_by(plan).items() if name not in self._undivided}
        super().__init__(model, watched, request.magnitudes)
        for name, source in self._undivided.items():
            self.watch(name, self.tensors[source], self.home(name))
        as_floats = {
            name: [x.node for x in sites] for name, sites in plan.float_inputs.items() if name not in plan.sites
        }
        for name, readers in as_floats.items():
            self.watch(name, self.tensors[name], self.home(name, readers))
        self._request, self._names = request, list(plan.inputs)
        self._in_bodies = {name for name, readers in (watched | as_floats).items() if self.home(name, readers).owner}
        layers = [x for x in tunable_layers(model, plan) if not request.is_first and x.data.name in request.axes]
        self._layers = {input_key(layer): layer for layer in layers}
        self._features = {key: (x.groups, _features(x)) for key, x in self._layers.items()}
        budget = max(_COVARIANCE_BYTES, sum(layer.weight.nbytes for layer in self._layers.values()) // 2)
        self._block = block_size(list(self._features.values()), budget) if request.covariances else 0

    @np.errstate(over="ignore", invalid="ignore")  # a summary that is not finite is not used
    def summarize(self, batch: Batch, values: dict[Any, Array]) -> RefinementStatistics:
        """The requested statistics of one batch."""
        request, random = self._request, np.random.default_rng(batch.first)
        relevant = {name: request.relevance.select(name, values[name], batch) for name in self._names}
        result = RefinementStatistics(self.statistics(batch, values | relevant))
        portion = len(batch.joined_from or [batch]) / request.runs
        if request.relevance and request.is_first:
            result.everywhere = self.statistics(batch, values)
        for name, selected in relevant.items():
            if selected.size and name not in self._undivided:
                shaped = by_channel(selected, *request.axes.get(name, (-1, 1)))
                with_moments = batch.first < _MOMENT_SAMPLES or name in self._in_bodies
                result.channels[name] = ChannelStatistics.of(shaped, with_moments)
                if name in request.with_rows and name in request.axes:
                    result.rows[name] = [_some_rows(shaped, _KEPT_ROWS * portion, random)]
        for key, layer in self._layers.items():
            if (data := relevant[layer.data.name]).size:
                share = max(_LEAST_ROWS, _ROWS_PER_INPUT * min(self._features[key][1], self._block)) * portion
                if layer.node.op == "Conv":
                    rows = sampled_patches(layer, data, _whole(share, random), random)
                else:
                    rows = _some_rows(by_channel(data, -1, channel_counts(layer)[0]), share, random)
                result.moments[key] = Moments(layer.groups, self._block, waiting=[rows])
        return result


def _features(layer: Layer) -> int:
    return layer.weight[0].size if layer.node.op == "Conv" else channel_counts(layer)[0]


def by_channel(values: Array, axis: int, channels: int) -> Array:
    """The values as [before, channels, after]. Where the channels cannot be told apart, there is one."""
    if channels == 1 or (axis < -1 and (values.ndim < -axis or values.shape[axis] != channels)):
        return values.reshape(1, 1, -1)
    return values.reshape(-1, channels, int(np.prod(values.shape[values.ndim + axis + 1 :])))


def _some_rows(shaped: Array, share: float, random: np.random.Generator) -> Array:
    chosen = chosen_rows(len(shaped) * shaped.shape[2], _whole(share, random), random)
    before, after = np.divmod(chosen, shaped.shape[2])
    return shaped[before, :, after]


def _whole(share: float, random: np.random.Generator) -> int:
    """A share rounded up or down at random, so that many runs still add up to the total."""
    return int(share + random.random())
