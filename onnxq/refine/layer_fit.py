"""Rewriting the model, and then fitting each layer's ranges, rounding and bias by its own error.

The model is measured and fitted one section at a time, so only one section's session and covariances are in memory.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxq.graph.per_token import divided_row_step
from onnxq.numerics.histogram import Statistics
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.plan import make_plan
from onnxq.passes.solve import Solution, joined_solution, storable
from onnxq.refine.measuring.statistics import RefinementStatistics
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.refine.step import Context, Step
from onnxq.refine.techniques.ranges import search_ranges
from onnxq.refine.trials import Scored
from onnxq.storage.table import PER_TOKEN, Rewrite

RangeFinder = Callable[[PlannedModel, RefinementStatistics], Candidate]
"""Gives a section's activations their scales, and its weights their nearest levels."""


def _rewrite_and_fit(textbook: Scored, context: Context) -> Scored:
    names, planned = _with_rewrites(textbook.candidate, context)
    if planned.uncalibrated:
        names.append("ranges")
    candidate, layer_names = fit_layers(planned, search_ranges, context)
    if not names + layer_names:
        return textbook
    return context.trials.score_together(names + layer_names, candidate)


STEP = Step(_rewrite_and_fit)


def fit_layers(planned: PlannedModel, find_ranges: RangeFinder, context: Context) -> tuple[Candidate, list[str]]:
    """The fitted candidate, and the names of the layer techniques that applied anywhere."""
    statistics = Statistics()
    solutions: list[Solution] = []
    applied = set()
    for section, measured in context.measurements.by_section(planned):
        usable = replace(section, plan=section.plan.without_tensors(section.unusable(measured.statistics)))
        candidate = find_ranges(usable, measured)
        for technique in context.layer_techniques:
            fitted = technique.apply(candidate, measured)
            if fitted is not None:
                candidate = fitted
                applied.add(technique)
        solutions.append(candidate.solution)
        statistics.add_tensors_of(measured.statistics)
        del measured  # or two sections' covariances would be alive at once

    planned = planned.without_unusable(statistics)
    candidate = planned.with_solution(statistics, joined_solution(planned.model, planned.plan, solutions))
    return candidate, [technique.name for technique in context.layer_techniques if technique in applied]


def _with_rewrites(textbook: Candidate, context: Context) -> tuple[list[str], PlannedModel]:
    """The model after the first rewriting technique that applies, with that one's name."""
    choice = context.measurements.rewrite_choice(textbook)
    for technique in context.rewrites:
        rewrites = technique.choose(choice)
        if rewrites:
            return [technique.name], _rewritten(context.planned, rewrites)
    return [], context.planned


def _rewritten(planned: PlannedModel, rewrites: list[Rewrite]) -> PlannedModel:
    model, transforms = apply_rewrites(planned.model, rewrites)
    plan = make_plan(model, planned.settings, planned.plan.float_reasons)
    planned = replace(planned, model=model, plan=plan, rewrites=rewrites, transforms=transforms)
    activations = {**planned.frozen.activations, **_divided_row_scales(planned)}
    return replace(planned, frozen=replace(planned.frozen, activations=activations))


def _divided_row_scales(planned: PlannedModel) -> dict[str, Scale]:
    """The scale of each tensor whose rows have been divided by their largest magnitudes. It needs no data."""
    nodes = planned.model.nodes_by_name()
    specs = {group.tensors[0]: group.spec for group in planned.plan.groups}
    scales = {}
    for rewrite in planned.rewrites:
        if rewrite.kind == PER_TOKEN:
            name = nodes[rewrite.consumers[0]].inputs[0].name
            step = np.array(divided_row_step(rewrite.offset or 0), np.float32)
            levels = specs[name].format
            middle = np.array((levels.low + levels.high + 1) // 2, np.int32)  # 0 in int8, and 128 in uint8
            scales[name] = storable(Scale(step, levels, PER_TOKEN, zero_point=middle), planned.settings)
    return scales
