"""What the three rewriting techniques share: turning their choice of rewrites into a candidate."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxq.graph.per_token import divided_row_step
from onnxq.numerics.scale import Scale
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.plan import make_plan
from onnxq.passes.solve import storable
from onnxq.refine.measurements import Measurements
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.refine.rewrites.choice import RewriteChoice
from onnxq.refine.step import Proposal
from onnxq.refine.techniques.ranges import search_ranges
from onnxq.storage.table import PER_TOKEN, Rewrite


def rewrite_proposal(name: str, choose: Callable[[RewriteChoice], list[Rewrite]], label_without: str) -> Proposal:
    """The proposal that applies the rewrites that `choose` gives, and then searches the ranges again."""

    def propose(best: Candidate, measurements: Measurements) -> Candidate | None:
        if best.rewrites:  # an earlier technique was kept, and its rewrites include these
            return None
        rewrites = choose(measurements.rewrite_choice(best))
        if not rewrites:
            return None
        planned = _rewritten(best, rewrites)
        measured = measurements.layer_inputs(planned)
        return search_ranges(planned.without_unusable(measured.statistics), measured)

    return Proposal(name, propose, label_without)


def _rewritten(best: Candidate, rewrites: list[Rewrite]) -> PlannedModel:
    model, transforms = apply_rewrites(best.model, rewrites)
    plan = make_plan(model, best.settings, best.plan.float_reasons)
    planned = PlannedModel(model, best.settings, plan, best.frozen, rewrites, transforms)
    activations = {**best.frozen.activations, **_divided_row_scales(planned)}
    return replace(planned, frozen=replace(best.frozen, activations=activations))


def _divided_row_scales(planned: PlannedModel) -> dict[str, Scale]:
    """The scale of each tensor whose rows have been divided by their largest magnitudes. It needs no data."""
    nodes = planned.model.nodes_by_name()
    specs = {group.tensors[0]: group.spec for group in planned.plan.groups}
    scales = {}
    for rewrite in planned.rewrites:
        if rewrite.kind == PER_TOKEN:
            name = nodes[rewrite.consumers[0]].inputs[0].name
            step = np.array(divided_row_step(rewrite.offset or 0), np.float32)
            scales[name] = storable(Scale(step, specs[name].format, PER_TOKEN), planned.settings)
    return scales
