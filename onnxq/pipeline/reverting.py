"""Leaving layers in float after calibration, to meet a budget, and the recipe that repeats that choice."""

from dataclasses import replace
from functools import partial

from onnxq.evaluation.gates import Gates
from onnxq.graph.ir import Model
from onnxq.options.override import Override
from onnxq.options.recipe import Recipe
from onnxq.passes.candidate import Candidate
from onnxq.passes.plan import make_plan, require_quantized
from onnxq.passes.plan.selection import user_choices, without_flags
from onnxq.pipeline.finishing import Finisher
from onnxq.pipeline.judging import Judges
from onnxq.pipeline.preparation import PreparedModel
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import REVERTED, SLOWER
from onnxq.search.budget import meet_budget
from onnxq.search.sensitivity import rank_layers


def with_reverted_layers(candidate: Candidate, prepared: PreparedModel) -> Candidate:
    """With the layers in float that the recipe reverts `after_calibration`.

    This comes after the remainder is measured, so that a budget's recipe gets the remainder that its search had.
    """
    candidate = candidate.keeping_float(user_choices(prepared.model, prepared.settings).reverted)
    require_quantized(candidate.plan, prepared.settings, prepared.model.label)
    return candidate


def meet_gates(
    candidate: Candidate, gates: Gates, finisher: Finisher, judges: Judges | None
) -> tuple[Candidate, Sensitivity | None]:
    """The candidate with the least compute in float that meets the budget, and the ranking if that took one."""
    if not gates or judges is None or not any(layer.is_quantized for layer in candidate.plan.layers):
        return candidate, None
    evaluator = judges.evaluator
    multiply_adds = finisher.prepared.multiply_adds
    rank = partial(rank_layers, candidate, evaluator.only_sqnr(), multiply_adds, judges.split.executor, "sqnr")
    return meet_budget(candidate, rank, gates, finisher.model_of, evaluator, judges.confirming)


def rebuilding_recipe(prepared: Model, candidate: Candidate, set_aside: bool) -> Recipe:
    """The recipe that gives the same file from the same data, with no search."""
    settings = candidate.settings
    plan = candidate.plan
    reasons = {name: reason for name, reason in plan.float_reasons.items() if reason in (REVERTED, SLOWER)}
    for name in make_plan(candidate.model, settings).embeddings:
        if name not in plan.embeddings:
            reasons[name] = REVERTED
    already_reverted = {override.nodes for override in settings.overrides if override.after_calibration}
    added = [
        Override(nodes=name, quantize=False, after_calibration=True, reason=None if reason == REVERTED else reason)
        for name, reason in reasons.items()
        if name not in already_reverted
    ]
    if added and settings.include:  # a flag would win over the new overrides
        settings = without_flags(prepared, settings)
    settings = replace(settings, overrides=(*settings.overrides, *added), set_aside=set_aside)
    return Recipe(**settings.to_json())
