"""From statistics and weights to scales."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxq.graph.ir import Model
from onnxq.graph.layers import Layer
from onnxq.numerics.arrays import Array
from onnxq.numerics.grid import INT32_BIAS, Grid, Scale, covering_scale
from onnxq.numerics.half import fit_half
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.ranges import threshold
from onnxq.numerics.weight_ranges import choose_weight_scale
from onnxq.passes.grids import activation_grid, weight_axis, weight_grid
from onnxq.passes.plan import Plan
from onnxq.passes.plan.selection import Settings
from onnxq.recipe import Recipe
from onnxq.targets import target_named

_UNREFINED_AUTO = "percentile"
ThresholdSearch = Callable[[Sequence[str], Grid], float]


@dataclass(frozen=True)
class QuantizedWeight:
    scale: Scale
    levels: Array
    is_nearest: bool = True
    """False where the levels were chosen to cancel each other's errors, and so are not the weight's own."""


@dataclass(frozen=True)
class Solution:
    activations: Mapping[str, Scale]
    """By tensor."""
    weights: Mapping[str, QuantizedWeight]
    """By layer."""
    bias_shifts: Mapping[str, Array] = field(default_factory=dict)
    """What to add to a layer's outputs while it is INT8."""
    input_shifts: Mapping[str, Array] = field(default_factory=dict)
    """The part of `bias_shifts` that offsets the input's rounding. The rest offsets the weight's."""


@dataclass(frozen=True)
class Frozen:
    """Scales that are given, and are used as they are."""

    activations: Mapping[str, Scale] = field(default_factory=dict)
    weights: Mapping[str, Scale] = field(default_factory=dict)
    allows_rewrites: bool = True


def solve(
    model: Model,
    plan: Plan,
    histograms: Mapping[str, Histogram],
    recipe: Recipe,
    frozen: Frozen,
    search: ThresholdSearch | None = None,
    weights: Mapping[str, QuantizedWeight] | None = None,
) -> Solution:
    """`search` is what the method `auto` uses, where there is more to go by than histograms."""
    activations: dict[str, Scale] = {}
    for group in plan.groups:
        given = [frozen.activations[name] for name in group if name in frozen.activations]
        if given:
            scale = max(given, key=lambda one: float(one.step))
        else:
            scale = _storable(group_scale(group, histograms, plan.settings(group), recipe, search), recipe)
        # A cache has a scale for each tensor, and those that meet must agree. Any other given scale is final.
        activations |= {x: frozen.activations.get(x, scale) if scale.method != "cache" else scale for x in group}
    return Solution(activations, weights or nearest_weights(model, plan, activations, recipe, frozen))


def needs_statistics(settings: Settings, recipe: Recipe) -> bool:
    return settings.amax is None and (settings.method or recipe.method) != "global"


def group_scale(
    group: Sequence[str],
    histograms: Mapping[str, Histogram],
    settings: Settings,
    recipe: Recipe,
    search: ThresholdSearch | None = None,
) -> Scale:
    """One scale that covers what the method keeps of each tensor."""
    method, grid = settings.method or recipe.method, activation_grid(recipe, settings.bits or recipe.activation_bits)
    if not needs_statistics(settings, recipe):
        limit = settings.amax or recipe.global_scale
        return covering_scale(-limit, limit, grid, "global" if settings.amax is None else "amax")
    members = [histograms[name] for name in group]
    if method == "auto" and search is not None:
        limit = search(group, grid)
        stretch = max(limit / max(member.amax for member in members), 1)
        ends = [(max(x.low * stretch, -limit), min(x.high * stretch, limit)) for x in members]
    else:
        method = _UNREFINED_AUTO if method == "auto" else method
        limits = [threshold(x, method, grid, recipe.percentile, recipe.kl_variant == "tvm") for x in members]
        ends = [(max(x.low, -limit), min(x.high, limit)) for x, limit in zip(members, limits, strict=True)]
    return covering_scale(min(low for low, _ in ends), max(high for _, high in ends), grid, method)


def nearest_weights(
    model: Model, plan: Plan, activations: Mapping[str, Scale], recipe: Recipe, frozen: Frozen
) -> dict[str, QuantizedWeight]:
    weights: dict[str, QuantizedWeight] = {}
    shared: dict[tuple[object, ...], QuantizedWeight] = {}
    for layer in plan.int8_layers(model):
        if layer.has_float_weight:
            name = layer.node.name
            bits = plan.weight_bits.get(name, recipe.weight_bits)
            scale = frozen.weights.get(name) or _weight_scale(layer, activations.get(layer.data.name), bits, recipe)
            key = (layer.weight_tensor.name, scale.axis, scale.grid, scale.step.tobytes(), scale.zero_point.tobytes())
            if key not in shared:
                shared[key] = QuantizedWeight(scale, scale.quantize(layer.weight))
            weights[name] = shared[key]
    return weights


def integer_bias(layer: Layer) -> Array | None:
    """The bias as one value per output channel, where an integer kernel can take it."""
    bias, attrs = layer.node.constant(2), layer.node.attrs
    if bias is None or layer.weight_index != 1 or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return None
    channels = layer.weight.shape[layer.output_axis(1, layer.weight.ndim) or 0]
    fits = layer.node.op != "ConvTranspose" and (bias.size == 1 or bias.size == bias.shape[-1] == channels)
    return np.broadcast_to(bias.reshape(-1), channels) if fits else None


def _weight_scale(layer: Layer, data: Scale | None, bits: int, recipe: Recipe) -> Scale:
    axis = weight_axis(layer, recipe)
    scale = choose_weight_scale(layer.weight, axis, weight_grid(layer, recipe, bits), recipe.weight_scale)
    if target_named(recipe.target).integer_kernels and data and (bias := integer_bias(layer)) is not None:
        # The bias's scale is the product of the other two. A tiny filter with a large bias would overflow int32.
        least = np.abs(bias) / (float(data.step) * INT32_BIAS.high / 2)
        scale = replace(scale, step=np.asarray(np.maximum(scale.step, least.max() if axis is None else least), "f4"))
    return _storable(scale, recipe)


def _storable(scale: Scale, recipe: Recipe) -> Scale:
    return replace(scale, step=fit_half(scale.step)) if recipe.remainder == "fp16" else scale
