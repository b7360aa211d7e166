"""Refinement's steps. Each makes the next candidate from the best so far, with a technique of `passes.refine`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxq.graph.per_token import divided_row_step
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.centring import allow_for_centring
from onnxq.passes.plan import make_plan
from onnxq.passes.solve import storable
from onnxq.refine.bias import correct_biases
from onnxq.refine.blocks import search_clipping
from onnxq.refine.measurements import Measurements
from onnxq.refine.ranges import channel_gains, least_harmful_threshold
from onnxq.refine.rewrite_choice import RewriteChoice
from onnxq.refine.rewriting import apply_rewrites
from onnxq.refine.rounding import compensate_rounding
from onnxq.refine.statistics import RefinementStatistics
from onnxq.storage.table import PER_TOKEN, Rewrite


@dataclass(frozen=True)
class Step:
    """One technique, as refinement tries it."""

    name: str
    propose: Callable[[Candidate, Measurements], Candidate | None]
    """The candidate with the technique applied, or None where it does not apply."""
    without: str | None = None
    """For a step that may lose at first and still win after the later ones: the label of the trials without it."""
    must_gain: bool = False
    """Whether any loss drops it, also one that chance could explain."""


def search_ranges(planned: PlannedModel, seen: RefinementStatistics, **options: Any) -> Candidate:
    """The candidate whose ranges harm the next layer least, where the method is `auto`."""
    search = partial(least_harmful_threshold, seen, channel_gains(planned.model, planned.plan))
    return planned.solved(seen.statistics, search=search, **options)


def _rewrite(
    choose: Callable[[RewriteChoice], list[Rewrite]], best: Candidate, measured: Measurements
) -> Candidate | None:
    """Each choice holds the simpler ones, so only the first that is kept applies."""
    if best.rewrites or not (rewrites := choose(measured.rewrite_choice(best))):
        return None
    model, transforms = apply_rewrites(best.model, rewrites)
    plan = make_plan(model, best.settings, best.plan.float_reasons)
    rewritten = PlannedModel(model, best.settings, plan, best.frozen, rewrites, transforms)
    rewritten = replace(
        rewritten,
        frozen=replace(best.frozen, activations={**best.frozen.activations, **_divided_row_scales(rewritten)}),
    )
    seen = measured.layer_inputs(rewritten)
    return search_ranges(rewritten.without_unusable(seen.statistics), seen)


def _divided_row_scales(planned: PlannedModel) -> dict[str, Scale]:
    """The scale of each tensor whose rows have been divided by their largest magnitudes. It needs no data."""
    nodes, specs, scales = planned.model.nodes_by_name(), {x.tensors[0]: x.spec for x in planned.plan.groups}, {}
    for rewrite in (one for one in planned.rewrites if one.kind == PER_TOKEN):
        name, step = nodes[rewrite.consumers[0]].inputs[0].name, divided_row_step(rewrite.offset or 0)
        scales[name] = storable(Scale(np.array(step, np.float32), specs[name].format, PER_TOKEN), planned.settings)
    return scales


def _search_clipping(best: Candidate, measured: Measurements) -> Candidate | None:
    if not best.plan.float_inputs:
        return None
    seen = measured.layer_inputs(best)
    solution = search_clipping(best.model, best.plan, best.solution, seen, best.settings, best.frozen.weights)
    return replace(best, solution=allow_for_centring(best.model, solution, best.rewrites)) if solution else None


def _correct_biases(best: Candidate, measured: Measurements) -> Candidate | None:
    solution = correct_biases(best.model, best.plan, best.solution, measured.layer_inputs(best))
    return replace(best, solution=solution) if solution.input_shifts else None


def _compensate_rounding(best: Candidate, measured: Measurements) -> Candidate | None:
    if best.settings.refine == "fast":
        return None
    solution = compensate_rounding(best.model, best.plan, best.solution, measured.layer_inputs(best))
    rounded = replace(best, solution=allow_for_centring(best.model, solution, best.rewrites))
    # A bias correction that was kept is for the old levels.
    return _correct_biases(rounded, measured) if best.solution.input_shifts else rounded


STEPS = (
    Step("rotations", partial(_rewrite, RewriteChoice.rotated), without="unrotated"),
    Step("per-token scales", partial(_rewrite, RewriteChoice.per_token), without="static"),
    Step("smoothing and centring", partial(_rewrite, RewriteChoice.static), without="unsmoothed"),
    Step("clipping search", _search_clipping),
    Step("bias correction", _correct_biases, must_gain=True),
    Step("compensated rounding", _compensate_rounding),
)
