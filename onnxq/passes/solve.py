"""From statistics and weights to scales."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from onnxq.graph.embeddings import column_factors, column_noise, tie_factors
from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.numerics.arrays import Array
from onnxq.numerics.half import fit_half
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.integer_format import INT8, INT32_BIAS
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.ranges import threshold
from onnxq.numerics.scale import Granularity, OperandSpec, Scale, covering_scale
from onnxq.numerics.weight_ranges import choose_weight_scale
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan, ScaleGroup
from onnxq.targets import target_named

_UNREFINED_AUTO = "mse"
_SPARE_RANGE = 64  # FP8 then still has all its digits down to 1/448 of the largest value
_MOST_TIED_NOISE = 1 / 64  # 18 dB. Under that, a table is worth storing a second time
_BY_ROW = OperandSpec(replace(INT8, low=-INT8.high), Granularity(0))
Search = Callable[[Sequence[str], NumberFormat], float] | None
"""What finds the threshold of a group of tensors under the method `auto`, if more than histograms is known."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight's levels and their scales."""

    scale: Scale
    levels: Array
    is_nearest: bool = True
    """False where the levels were chosen to cancel each other's errors, and so are not the weight's own."""
    factors: Array | None = None
    """For an embedding table: what each column was divided by first."""


@dataclass(frozen=True)
class Tie:
    """A layer whose weight, times a factor for each input channel, is an embedding table."""

    layer: str
    factors: Array


@dataclass(frozen=True)
class Solution:
    """The scales, levels and bias corrections for a plan."""

    activations: Mapping[str, Scale]
    """By tensor."""
    weights: Mapping[str, QuantizedWeight]
    """By layer, and by embedding lookup."""
    bias_shifts: Mapping[str, Array] = field(default_factory=dict)
    """What to add to a layer's outputs while it is quantized."""
    input_shifts: Mapping[str, Array] = field(default_factory=dict)
    """The part of `bias_shifts` that offsets the input's rounding. The rest offsets the weight's."""
    ties: Mapping[str, Tie] = field(default_factory=dict)
    """By embedding lookup."""


@dataclass(frozen=True)
class FrozenScales:
    """Scales that are given, and are used as they are."""

    activations: Mapping[str, Scale] = field(default_factory=dict)
    weights: Mapping[str, Scale] = field(default_factory=dict)
    allows_rewrites: bool = True
    widenable: Container[str] = ()
    """The activations whose scale is from a calibration cache. Where several must share one, the largest serves."""
    column_factors: Mapping[str, Array] = field(default_factory=dict)
    """By embedding lookup, those that go with its scales in `weights`."""


def solve(
    model: Model,
    plan: Plan,
    histograms: Mapping[str, Histogram],
    settings: Settings,
    frozen: FrozenScales,
    search: Search = None,
    weights: Mapping[str, QuantizedWeight] | None = None,
    auto: str = _UNREFINED_AUTO,
) -> Solution:
    """The scales for a plan. The method "auto" is `search` if there is one, else `auto`. Given `weights` are reused."""
    activations: dict[str, Scale] = {}
    for group in plan.groups:
        given = {name: frozen.activations[name] for name in group.tensors if name in frozen.activations}
        widest = max(given, key=lambda name: float(given[name].step), default="")
        scale = given[widest] if given else storable(group_scale(group, histograms, settings, search, auto), settings)
        activations |= dict.fromkeys(group.tensors, scale) | ({} if widest in frozen.widenable else given)
    weights = weights or nearest_weights(model, plan, activations, settings, frozen) | _embeddings(model, plan, frozen)
    return Solution(activations, weights, ties=_ties(model, plan, weights))


def group_scale(
    group: ScaleGroup,
    histograms: Mapping[str, Histogram],
    settings: Settings,
    search: Search = None,
    auto: str = _UNREFINED_AUTO,
) -> Scale:
    """One scale that covers what the method keeps of each tensor."""
    method, number_format = group.method, group.spec.format
    if not group.needs_statistics:
        limit = group.amax or settings.global_scale
        return covering_scale(-limit, limit, group.spec, "global" if group.amax is None else "amax")
    members = [histograms[name] for name in group.tensors]
    if method == "auto" and search is not None:
        limit = search(group.tensors, number_format)
        stretch = max(limit / max(member.amax for member in members), 1)
        ends = [(max(x.low * stretch, -limit), min(x.high * stretch, limit)) for x in members]
    else:
        method = auto if method == "auto" else method
        limits = [
            threshold(x, method, number_format, settings.percentile, settings.kl_variant == "tvm") for x in members
        ]
        ends = [(max(x.low, -limit), min(x.high, limit)) for x, limit in zip(members, limits, strict=True)]
    low, high = min(low for low, _ in ends), max(high for _, high in ends)
    return covering_scale(max(low, group.bounds.low), min(high, group.bounds.high), group.spec, method)


def nearest_weights(
    model: Model, plan: Plan, activations: Mapping[str, Scale], settings: Settings, frozen: FrozenScales
) -> dict[str, QuantizedWeight]:
    """Each layer's weight rounded to its nearest levels. Layers that quantize one weight alike share them."""
    weights: dict[str, QuantizedWeight] = {}
    shared: dict[tuple[object, ...], QuantizedWeight] = {}
    for layer in plan.quantized_layers(model):
        if layer.has_float_weight:
            name, data = layer.node.name, activations.get(layer.data.name)
            scale = frozen.weights.get(name) or _weight_scale(layer, data, plan.weights[name], settings)
            key = (
                layer.weight_tensor.name,
                scale.granularity,
                scale.format,
                scale.step.tobytes(),
                scale.zero_point.tobytes(),
            )
            if key not in shared:
                shared[key] = QuantizedWeight(scale, scale.quantize(layer.weight))
            weights[name] = shared[key]
    return weights


def _embeddings(model: Model, plan: Plan, frozen: FrozenScales) -> dict[str, QuantizedWeight]:
    nodes, by_table, weights = model.nodes_by_name(), {}, {}
    for name in plan.embeddings:
        if (table := nodes[name].inputs[0]) not in by_table:
            factors = frozen.column_factors.get(name) if name in frozen.weights else column_factors(table.values)
            values = table.values if factors is None else table.values / factors
            scale = frozen.weights.get(name) or choose_weight_scale(values, _BY_ROW, "max")
            by_table[table] = QuantizedWeight(scale, scale.quantize(values), factors=factors)
        weights[name] = by_table[table]
    return weights


def _ties(model: Model, plan: Plan, weights: Mapping[str, QuantizedWeight]) -> dict[str, Tie]:
    nodes, ties = model.nodes_by_name(), {}
    for name, layer in product(plan.embeddings, plan.quantized_layers(model)):
        scale = weights[layer.node.name].scale if layer.has_float_weight else None
        if scale is None or scale.format.dtype != "int8" or scale.zero_point.any():
            continue
        table = nodes[name].inputs[0].values
        factors = tie_factors(table, layer)
        if factors is not None and column_noise(table, scale.step.reshape(-1), factors) <= _MOST_TIED_NOISE:
            ties[name] = Tie(layer.node.name, factors)
    return ties


def input_scale(layer: Layer, plan: Plan, solution: Solution) -> Scale | None:
    """The scale of a weighted layer's input, or None if it reads that in float."""
    is_quantized = any(site.node == layer.node.name for site in plan.sites.get(layer.data.name, ()))
    return solution.activations[layer.data.name] if is_quantized else None


def integer_bias(layer: Layer) -> Array | None:
    """The bias as one value per output channel, where an integer kernel can take it."""
    bias, attrs = layer.node.constant(2), layer.node.attrs
    if bias is None or layer.weight_index != 1 or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return None
    channels = layer.weight.shape[layer.output_axis(layer.weight.ndim) or 0]
    fits = layer.node.op != "ConvTranspose" and (bias.size == 1 or bias.size == bias.shape[-1] == channels)
    return np.broadcast_to(bias.reshape(-1), channels) if fits else None


def _weight_scale(layer: Layer, data: Scale | None, spec: OperandSpec, settings: Settings) -> Scale:
    scale = choose_weight_scale(layer.weight, spec, settings.weight_scale)
    has_integer_bias = target_named(settings.target).quantizes_bias and spec.granularity.block is None
    if has_integer_bias and data and (bias := integer_bias(layer)) is not None:
        # The bias's scale is the product of the other two. A tiny filter with a large bias would overflow int32.
        least = np.abs(bias) / (float(data.step) * INT32_BIAS.high / 2)
        step = np.maximum(scale.step, least.max() if scale.axis is None else least)
        scale = replace(scale, step=np.asarray(step, np.float32))
    return storable(scale, settings)


def storable(scale: Scale, settings: Settings) -> Scale:
    """The scale as the remainder's type can hold it."""
    spare_factor = _SPARE_RANGE if scale.format.relative_noise else 1
    return replace(scale, step=fit_half(scale.step, spare_factor)) if settings.remainder == "fp16" else scale
