"""Finding a prepared model's scales: from a table, from saved statistics, by textbook calibration or by refinement."""

from dataclasses import replace
from functools import partial

from onnxq.errors import Error, quoted
from onnxq.graph.ir import Model
from onnxq.numerics.histogram import Statistics
from onnxq.options.recipe import Recipe
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import collect, watched_by
from onnxq.passes.existing import existing_scales
from onnxq.passes.plan import make_plan, require_effect, require_quantized
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.solve import FrozenScales
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.saved_scales import plan_from_table
from onnxq.refine.refinement import refine
from onnxq.results.summary import Trial
from onnxq.storage.metadata import read_metadata
from onnxq.storage.statistics import SavedStatistics
from onnxq.storage.table import Table

Saved = Table | SavedStatistics | None
"""What an earlier run left to take the scales from."""


def plan_model(model: Model, recipe: Recipe) -> PlannedModel:
    """The model with its plan. The scales that it has stay frozen, and what onnxq left float stays float."""
    asked = {node.name for node, wanted in user_choices(model, recipe).nodes.items() if wanted}
    on_purpose = {name: why for name, why in read_metadata(model).get("float", {}).items() if name not in asked}
    plan = make_plan(model, recipe, on_purpose)
    require_effect(model, recipe, plan)
    return PlannedModel(model, recipe, plan, FrozenScales(existing_scales(model)))


def calibrate_model(prepared: PreparedModel, split: DataSplit, saved: Saved = None) -> tuple[Candidate, list[Trial]]:
    """The candidate with all its scales, and refinement's trials. Layers that a budget reverted are still quantized."""
    model, recipe, stats = prepared.model, prepared.recipe, saved if isinstance(saved, SavedStatistics) else None
    planned = plan_from_table(model, recipe, saved) if isinstance(saved, Table) else plan_model(model, recipe)
    require_quantized(planned.plan, recipe, model.label)
    statistics, uncalibrated, data = Statistics(), planned.uncalibrated, split.calibration
    if stats is not None:
        stats.require_model(prepared.source)
        planned, statistics = _within_statistics(planned, stats.statistics), stats.statistics
    elif uncalibrated and data is None:
        raise Error(
            f"got no samples, expected some to calibrate {quoted(uncalibrated, 3)} on. Give --data, or --stats, "
            "--scales or --method global"
        )
    has_work = any(
        x.has_float_weight or x.data.name in uncalibrated for x in planned.plan.quantized_layers(planned.model)
    )
    if recipe.refine != "none" and has_work and data and split.tuning:
        if stats is not None:
            planned = planned.without_unusable(statistics)
            scales = planned.solved(statistics).solution.activations
            planned = replace(planned, frozen=FrozenScales(scales, allows_rewrites=False))
        candidate, trials = refine(planned, data, split.tuning, prepared.multiply_adds, split.more_for_rescue)
    else:
        # Weights alone need no statistics, but the pass also shows the shapes that TensorRT is to build for.
        if stats is None and data and (uncalibrated or recipe.remainder == "fp16" or planned.plan.float_inputs):
            job = partial(collect, planned.model, watched_by(planned.plan), recipe.remainder == "fp16")
            statistics = data.run_pass(job)
        if not isinstance(saved, Table):
            planned = planned.without_short_attention(
                stats.shapes if stats else data.samples.profile.shapes if data else {}
            )
        candidate, trials = planned.without_unusable(statistics).solved(statistics), []
    require_quantized(candidate.plan, recipe, model.label)
    split.require_label_count()
    return candidate, trials


def _within_statistics(planned: PlannedModel, statistics: Statistics) -> PlannedModel:
    """The plan without the pairs that the statistics lack, if no layer needs those and the user did not ask for them.

    Earlier releases put fewer pairs between the layers, and left Einsum and fused ops alone, so their files lack some.
    """
    if not (missing := [name for name in planned.uncalibrated if name not in statistics.histograms]):
        return planned
    model, recipe, plan = planned.model, planned.settings, planned.plan
    fewer = make_plan(model, recipe, plan.float_reasons, dict.fromkeys(missing, "not measured"), within=plan)
    choices, nodes = user_choices(model, recipe), model.nodes_by_name()
    asked = [x for x in missing if any(choices.nodes.get(nodes[site.node]) for site in plan.sites[x])]
    lost = [name for name in fewer.float_reasons.keys() - plan.float_reasons.keys() if not nodes[name].source_op]
    if lost or asked or any(tensor.name in missing for tensor in choices.tensors):
        raise Error(f"the statistics do not hold {quoted(missing, 3)}. Run `onnxq calibrate` with --all-tensors")
    return replace(planned, plan=fewer)
