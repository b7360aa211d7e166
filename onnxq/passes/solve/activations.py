"""Choosing the scale of each group of activations.

A group's range comes from the first of these that applies:

1. A frozen scale of one of its tensors.
2. The user's `amax`, or the method "global". Neither needs data.
3. Refinement's search, under the method "auto".
4. The threshold that the method (KL, percentile, MSE or max) finds in each tensor's histogram.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxq.graph.layers import Layer
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.number_format import NumberFormat
from onnxq.numerics.ranges import threshold
from onnxq.numerics.scale import Scale, covering_scale
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan, ScaleGroup
from onnxq.passes.solve.storage import storable
from onnxq.passes.solve.types import FrozenScales, Solution

UNREFINED_AUTO = "mse"
"""What the method "auto" stands for without refinement."""
Search = Callable[[Sequence[str], NumberFormat], float] | None
"""Finds the threshold of a group of tensors for the method "auto". Refinement gives one, as it measures more."""


class _Range(NamedTuple):
    low: float
    high: float


def activation_scales(
    plan: Plan, histograms: Mapping[str, Histogram], settings: Settings, frozen: FrozenScales, search: Search, auto: str
) -> dict[str, Scale]:
    """The scale of each activation that the plan quantizes."""
    scales: dict[str, Scale] = {}
    for group in plan.groups:
        if any(name in frozen.activations for name in group.tensors):
            scales |= _frozen_scales(group, frozen)
        else:
            scale = group_scale(group, histograms, settings, search, auto)
            scales |= dict.fromkeys(group.tensors, storable(scale, settings))
    return scales


def _frozen_scales(group: ScaleGroup, frozen: FrozenScales) -> dict[str, Scale]:
    """A tensor with no frozen scale takes the group's largest. The others keep their own, unless they may widen."""
    given = {name: frozen.activations[name] for name in group.tensors if name in frozen.activations}
    widest = max(given, key=lambda name: float(given[name].step))
    scales = dict.fromkeys(group.tensors, given[widest])
    if widest not in frozen.widenable:
        scales |= given
    return scales


def group_scale(
    group: ScaleGroup,
    histograms: Mapping[str, Histogram],
    settings: Settings,
    search: Search = None,
    auto: str = UNREFINED_AUTO,
) -> Scale:
    """One scale that covers the calibrated range of every tensor in the group."""
    if not group.needs_statistics:
        limit = group.amax or settings.global_scale
        method = "global" if group.amax is None else "amax"
        return covering_scale(-limit, limit, group.spec, method)

    members = [histograms[name] for name in group.tensors]
    method = group.method
    if method == "auto" and search is not None:
        ranges = _ranges_up_to(search(group.tensors, group.spec.format), members)
    else:
        if method == "auto":
            method = auto
        ranges = [_calibrated_range(member, method, group.spec.format, settings) for member in members]

    low = min(member.low for member in ranges)
    high = max(member.high for member in ranges)
    return covering_scale(max(low, group.bounds.low), min(high, group.bounds.high), group.spec, method)


def _calibrated_range(histogram: Histogram, method: str, number_format: NumberFormat, settings: Settings) -> _Range:
    """The range that a tensor had, clipped at the method's threshold."""
    limit = threshold(histogram, method, number_format, settings.percentile, tvm=settings.kl_variant == "tvm")
    return _Range(max(histogram.low, -limit), min(histogram.high, limit))


def _ranges_up_to(limit: float, histograms: Sequence[Histogram]) -> list[_Range]:
    """Each tensor's range, clipped at `limit`. A limit above all that was seen stretches the ranges to reach it."""
    largest_seen = max(histogram.amax for histogram in histograms)
    stretch = max(limit / largest_seen, 1)
    return [
        _Range(max(histogram.low * stretch, -limit), min(histogram.high * stretch, limit)) for histogram in histograms
    ]


def input_scale(layer: Layer, plan: Plan, solution: Solution) -> Scale | None:
    """The scale of a weighted layer's input, or None if the layer reads that in float."""
    sites = plan.sites.get(layer.data.name, ())
    is_quantized = any(site.node == layer.node.name for site in sites)
    return solution.activations[layer.data.name] if is_quantized else None
