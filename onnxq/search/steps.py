"""Refinement's steps. Each makes the next candidate from the best so far, with a technique of `passes.refine`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxq.formats.table import Rewrite
from onnxq.graph.layers import CONVOLUTIONS
from onnxq.passes.plan import make_plan
from onnxq.passes.refine.bias import allow_for_centring, correct_biases
from onnxq.passes.refine.ranges import channel_gains, least_harmful_threshold
from onnxq.passes.refine.regions import Region, find_regions
from onnxq.passes.refine.relevance import Relevance, single_tokens
from onnxq.passes.refine.rewriting import apply_rewrites
from onnxq.passes.refine.rounding import compensate_rounding
from onnxq.passes.refine.smoothing import NoiseModel, choose_rewrite, exact_in_half
from onnxq.passes.refine.statistics import RefinementStatistics, StatisticsRequest, channel_axes, collect_for_refinement
from onnxq.runtime.executor import CalibrationData
from onnxq.search.candidate import Candidate, PlannedModel
from onnxq.targets import target_named

_COMPENSATED_NOISE = 0.5  # the share of the weights' rounding noise that compensation typically leaves


class Measurements:
    """The passes over the calibration data that the steps need. Each is made once."""

    def __init__(self, planned: PlannedModel, data: CalibrationData, padding_mask: str | None) -> None:
        self._data, self._mask = data, padding_mask
        self._latest: dict[int, RefinementStatistics] = {}
        self.regions = _rewritable_regions(planned)
        self.first = self._run_pass(planned, self.regions, runs=0)
        """The ranges of the channels, before any rewrite."""

    def layer_inputs(self, planned: PlannedModel) -> RefinementStatistics:
        """The means and covariances of what each layer reads. They are large, so only one model's are kept."""
        if id(planned.model) not in self._latest:
            self._latest.clear()
            self._latest[id(planned.model)] = self._run_pass(planned, [], self.first.runs)
        return self._latest[id(planned.model)]

    def _run_pass(self, planned: PlannedModel, regions: Sequence[Region], runs: int) -> RefinementStatistics:
        model, plan, recipe = planned.model, planned.plan, planned.recipe
        axes = {x.name: (region.axis, region.channels) for region in regions for x in region.tensors}
        full, half = recipe.refine == "full", recipe.remainder == "fp16"
        relevance = Relevance(self._mask, single_tokens(model))
        request = StatisticsRequest(axes | channel_axes(model, plan), relevance, runs, full, half and bool(runs))
        return self._data.run_pass(partial(collect_for_refinement, model, plan, request))


@dataclass(frozen=True)
class Step:
    """One technique, as refinement tries it."""

    name: str
    propose: Callable[[Candidate, Measurements], Candidate | None]
    """The candidate with the technique applied, or None where it does not apply."""
    without: str | None = None
    """For a step that may lose at first and still win after the later ones: the label of the trials without it."""


def search_ranges(planned: PlannedModel, seen: RefinementStatistics, **options: Any) -> Candidate:
    """The candidate whose ranges harm the next layer least, where the method is `auto`."""
    search = partial(least_harmful_threshold, seen, channel_gains(planned.model, planned.plan))
    return planned.solved(seen.statistics, search=search, **options)


def _smooth(best: Candidate, measured: Measurements) -> Candidate | None:
    if not (rewrites := _choose_rewrites(best, measured.regions, measured.first)):
        return None
    model, transforms = apply_rewrites(best.model, rewrites)
    plan = make_plan(model, best.recipe, best.plan.float_reasons)
    rewritten = PlannedModel(model, best.recipe, plan, best.frozen, rewrites, transforms)
    seen = measured.layer_inputs(rewritten)
    return search_ranges(rewritten.without_unusable(seen.statistics), seen)


def _correct_biases(best: Candidate, measured: Measurements) -> Candidate:
    return replace(best, solution=correct_biases(best.model, best.plan, best.solution, measured.layer_inputs(best)))


def _compensate_rounding(best: Candidate, measured: Measurements) -> Candidate | None:
    if best.recipe.refine != "full":
        return None
    solution = compensate_rounding(best.model, best.plan, best.solution, measured.layer_inputs(best))
    rounded = replace(best, solution=allow_for_centring(best.model, solution, best.rewrites))
    # A bias correction that was kept is for the old levels.
    return _correct_biases(rounded, measured) if best.solution.input_shifts else rounded


STEPS = (
    Step("smoothing and centring", _smooth, without="unsmoothed"),
    Step("bias correction", _correct_biases),
    Step("compensated rounding", _compensate_rounding),
)


def _rewritable_regions(planned: PlannedModel) -> list[Region]:
    """The regions that may be rewritten: those where the user has given no scale and named no tensor."""
    if not planned.frozen.allows_rewrites:
        return []
    free = set(planned.uncalibrated)
    named = {*planned.recipe.quantize_tensor, *(x.tensor for x in planned.recipe.overrides)}

    def is_free(region: Region) -> bool:
        names = {tensor.name for tensor in (region.anchor, *region.tensors)}
        return named.isdisjoint(names) and names & planned.plan.sites.keys() <= free

    return list(filter(is_free, find_regions(planned.model, planned.plan)))


def _choose_rewrites(planned: PlannedModel, regions: Sequence[Region], first: RefinementStatistics) -> list[Rewrite]:
    recipe = planned.recipe
    weight_levels = target_named(recipe.target).weight_format(recipe.weight_bits).high
    noise = _COMPENSATED_NOISE if recipe.refine == "full" else 1.0
    noise_model = NoiseModel(2 ** (recipe.activation_bits - 1) - 1, weight_levels, recipe.per_tensor_weights, noise)
    channels = {name: one for name, one in first.channels.items() if name in planned.plan.sites}
    int8, rewrites = {layer.name for layer in planned.plan.layers if layer.int8}, []
    for region in regions:
        if (region.folds or all(x.node.name in int8 for x in region.sinks)) and (
            chosen := choose_rewrite(region, channels, noise_model)
        ):
            if recipe.remainder == "fp16" and not region.folds:
                chosen = exact_in_half(*chosen)
            between_convolutions = any(source.kind in CONVOLUTIONS for source in region.sources)
            kind = "centring" if chosen[0] is None else "equalization" if between_convolutions else "smoothing"
            consumers = [sink.node.name for sink in region.sinks if sink.data is region.anchor]
            factors, mean = 1 if chosen[0] is None else chosen[0], channels[region.anchor.name].mean
            means = None if chosen[1] is None else ((mean - chosen[1]) / factors).astype(np.float32)
            rewrites.append(Rewrite(kind, region.anchor.name, region.axis, region.folds, consumers, *chosen, means))
    return rewrites
