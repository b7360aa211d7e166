"""The recipe that repeats what a budget or tuning chose."""

from dataclasses import replace

from onnxq.graph.ir import Model
from onnxq.options.override import Override
from onnxq.options.recipe import with_defaults
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate
from onnxq.passes.plan import make_plan
from onnxq.passes.plan.selection import without_flags
from onnxq.results.summary import REVERTED, SLOWER


def rebuilding_recipe(prepared: Model, candidate: Candidate, set_aside: bool) -> Settings:
    """The recipe that gives the same file from the same data, with no search."""
    settings = candidate.settings
    known = {one.nodes for one in settings.overrides if one.after_calibration}
    plan, wanted = candidate.plan, make_plan(candidate.model, settings).embeddings
    reasons = {name: why for name, why in plan.float_reasons.items() if why in (REVERTED, SLOWER)}
    reasons |= {name: REVERTED for name in wanted if name not in plan.embeddings}
    added = [
        Override(nodes=name, quantize=False, after_calibration=True, reason=None if why == REVERTED else why)
        for name, why in reasons.items()
        if name not in known
    ]
    if added and settings.include:
        settings = without_flags(prepared, settings)
    return with_defaults(replace(settings, overrides=[*settings.overrides, *added], set_aside=set_aside))
