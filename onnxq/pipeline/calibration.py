"""Finding a planned model's scales: by refinement, by textbook calibration, or from saved statistics."""

from dataclasses import replace
from functools import partial

from onnxq.errors import Error, quoted
from onnxq.numerics.histogram import Statistics
from onnxq.passes.candidate import Candidate, PlannedModel
from onnxq.passes.collect import collect, watched_by
from onnxq.passes.plan import make_plan, require_quantized
from onnxq.passes.plan.selection import user_choices
from onnxq.passes.solve import FrozenScales
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.request import Request
from onnxq.refine.refinement import refine
from onnxq.results.summary import Trial
from onnxq.runtime.executor import CalibrationData
from onnxq.storage.metadata import ShapeRanges


def calibrate(
    planned: PlannedModel, prepared: PreparedModel, split: DataSplit, request: Request
) -> tuple[Candidate, list[Trial]]:
    """The candidate with all its scales, and refinement's trials."""
    settings = planned.settings
    data = split.calibration
    require_quantized(planned.plan, settings, prepared.model.label)
    if request.stats is not None:
        request.stats.require_model(prepared.source)
        planned = _within_statistics(planned, request.stats.statistics)
    elif planned.uncalibrated and data is None:
        raise Error(
            f"got no samples, expected some to calibrate {quoted(planned.uncalibrated, 3)} on. Give --data, or "
            "--stats, --scales or --method global"
        )
    trials: list[Trial] = []
    if settings.refine != "none" and data is not None and _can_be_refined(planned):
        if request.stats is not None:
            planned = _with_frozen_ranges(planned, request.stats.statistics)
        candidate, trials = refine(planned, data, split.for_trials(prepared.multiply_adds), prepared.multiply_adds)
    else:
        candidate = _textbook(planned, data, request)
    require_quantized(candidate.plan, settings, prepared.model.label)
    if data is not None and split.judging is not None and split.evaluation is None:
        split.judging.criteria.require_label_count(data.samples)  # a stream's samples are only now counted
    return candidate, trials


def _can_be_refined(planned: PlannedModel) -> bool:
    """Whether any quantized layer has a weight to round, or an input with no scale yet."""
    uncalibrated = set(planned.uncalibrated)
    layers = planned.plan.quantized_layers(planned.model)
    return any(layer.has_float_weight or layer.data.name in uncalibrated for layer in layers)


def _textbook(planned: PlannedModel, data: CalibrationData | None, request: Request) -> Candidate:
    """Each range by its method, from saved statistics or from one pass over the data."""
    statistics = Statistics()
    shapes: ShapeRanges = {}
    if request.stats is not None:
        statistics = request.stats.statistics
        shapes = request.stats.shapes
    elif data is not None:
        is_fp16 = planned.settings.remainder == "fp16"
        # Weights alone need no statistics, but the pass also shows the shapes that TensorRT is to build for.
        if planned.uncalibrated or is_fp16 or planned.plan.float_inputs:
            statistics = data.run_pass(partial(collect, planned.model, watched_by(planned.plan), is_fp16))
        shapes = data.samples.profile.shapes
    if request.table is None:
        planned = planned.without_short_attention(shapes)
    return planned.without_unusable(statistics).solved(statistics)


def _with_frozen_ranges(planned: PlannedModel, statistics: Statistics) -> PlannedModel:
    """With the activations' scales from saved statistics, which leaves refinement the weights and biases."""
    planned = planned.without_unusable(statistics)
    scales = planned.solved(statistics).solution.activations
    return replace(planned, frozen=FrozenScales(scales, ranges_are_free=False))


def _within_statistics(planned: PlannedModel, statistics: Statistics) -> PlannedModel:
    """The plan without the pairs that the statistics lack, if no layer needs those and the user did not ask for them.

    Earlier releases put fewer pairs between the layers, and left Einsum and fused ops alone, so their files lack some.
    """
    missing = [name for name in planned.uncalibrated if name not in statistics.histograms]
    if not missing:
        return planned
    model = planned.model
    plan = planned.plan
    reduced = make_plan(
        model, planned.settings, plan.float_reasons, dict.fromkeys(missing, "not measured"), within=plan
    )
    nodes = model.nodes_by_name()
    newly_float = reduced.float_reasons.keys() - plan.float_reasons.keys()
    loses_layer = any(not nodes[name].source_op for name in newly_float)
    choices = user_choices(model, planned.settings)
    readers = [nodes[site.node] for name in missing for site in plan.sites[name]]
    is_included = any(choices.nodes.get(node) for node in readers)
    is_named = any(tensor.name in missing for tensor in choices.tensors)
    if loses_layer or is_included or is_named:
        raise Error(f"the statistics do not hold {quoted(missing, 3)}. Run `onnxq calibrate` with --all-tensors")
    return replace(planned, plan=reduced)
