"""Preparing a model, and planning which of its layers and tensors get quantizers."""

from dataclasses import dataclass, replace

from onnxq.options.resolve import Resolved
from onnxq.passes.boundary import Cut
from onnxq.passes.candidate import PlannedModel
from onnxq.passes.existing import existing_scales
from onnxq.passes.plan import make_plan, require_effect
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.solve import FrozenScales
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.preparation import PreparedModel, prepare_verified
from onnxq.pipeline.saved_scales import plan_from_table
from onnxq.pipeline.unused_options import without_unused
from onnxq.storage.metadata import read_metadata
from onnxq.storage.table import Table


@dataclass(frozen=True)
class Planning:
    """A prepared model with its plan, and a warning for each option that does nothing."""

    prepared: PreparedModel
    planned: PlannedModel
    warnings: list[str]


def prepare_and_plan(cut: Cut, options: Resolved, split: DataSplit | None) -> Planning:
    """Prepare and plan the front of a cut. With samples, the prepared model is checked against the source."""
    settings, unreached = cut.settings_for_front(options.settings)
    evaluator = None
    if split is not None:
        evaluator = split.judging
        settings = replace(settings, output_mask=split.mask)  # so that the scale table records it
    prepared = prepare_verified(cut.front, settings, evaluator)
    planned = _plan(prepared, options.job.table)
    options = without_unused(replace(options, settings=settings), planned)
    if options.settings != settings:  # an option that does nothing must leave no trace, such as a higher opset
        del prepared, planned
        prepared = prepare_verified(cut.front, options.settings, evaluator)
        planned = _plan(prepared, options.job.table)
    return Planning(prepared, planned, [*unreached, *options.warnings])


def _plan(prepared: PreparedModel, table: Table | None) -> PlannedModel:
    """A table's plan, or else the rules'. The model's own scales stay, as do the layers that onnxq left float."""
    model = prepared.model
    settings = prepared.settings
    if table is not None:
        return plan_from_table(model, settings, table)
    included = {node.name for node, is_wanted in user_choices(model, settings).nodes.items() if is_wanted}
    left_float = read_metadata(model).get("float", {})
    plan = make_plan(model, settings, {name: reason for name, reason in left_float.items() if name not in included})
    require_effect(model, settings, plan)
    return PlannedModel(model, settings, plan, FrozenScales(existing_scales(model)))
