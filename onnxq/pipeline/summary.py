"""Gathering what a quantization did into its summary."""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnxq.graph.ir import FLOAT16, Model
from onnxq.graph.layers import LAYER_OPS, as_layer
from onnxq.graph.linear import channel_counts
from onnxq.graph.quantizers import layer_encoding
from onnxq.graph.rotation import KERNELS_PER_ROTATION
from onnxq.graph.save import file_size
from onnxq.passes.boundary import Cut
from onnxq.passes.plan import Plan
from onnxq.passes.workload import unknown_ops
from onnxq.pipeline.assessment import Assessment
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.drift import weight_drifts
from onnxq.pipeline.finishing import Finished
from onnxq.pipeline.planning import Planning
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.request import Request
from onnxq.results.summary import LayerSummary, Summary, Trial, int8_share
from onnxq.storage.table import PER_TOKEN, Rewrite
from onnxq.targets import target_named
from onnxq.targets.formats.fp16 import LEFT_FOR_FP16, UNSAFE_IN_FP16


def summarize(
    finished: Finished,
    assessment: Assessment,
    trials: list[Trial],
    planning: Planning,
    cut: Cut,
    split: DataSplit,
    request: Request,
) -> Summary:
    """The summary of a finished model, which has the rest of its cut attached."""
    model = finished.model
    candidate = finished.candidate
    profile = finished.profile
    prepared = planning.prepared
    settings = prepared.settings
    layers = layer_summaries(candidate.plan, prepared.multiply_adds, model) + cut.later_layers
    dynamic_inputs = {tensor.name for tensor in model.graph.inputs if not tensor.is_static}
    return Summary(
        target=settings.target,
        format=settings.format,
        opset=model.opset,
        layers=layers,
        calibration_samples=candidate.statistics.samples,
        left_over_samples=profile.left_over,
        judged_on=assessment.judged_on,
        comparison=assessment.comparison,
        dynamic_shapes={name: ends for name, ends in profile.shapes.items() if name in dynamic_inputs},
        findings=finished.findings,
        trials=trials,
        rewrites=_rewrite_counts(finished.table.rewrites, prepared),
        drifts=[] if request.table is None else weight_drifts(candidate),
        missing_shards=[] if request.stats is None else request.stats.missing_shards,
        warnings=[*planning.warnings, *cut.warnings, *assessment.warnings],
        int8_embeddings=list(candidate.plan.embeddings),
        uncounted=_uncounted_ops(layers, model),
        cut_texts=sum(samples.cut_texts for samples in split.all_samples),
        state={name: output for samples in split.all_samples for name, output in samples.state.items()},
        size=file_size(model),
        source_size=sum(path.stat().st_size for path in cut.source.files) or file_size(cut.source),
        speed=assessment.speed,
        hardware=target_named(settings.target).hardware_for(layer.format for layer in layers),
        too_coarse_for_fp16=list(finished.remainder.too_coarse),
    )


def layer_summaries(
    plan: Plan, multiply_adds: Mapping[str, float], finished: Model | None = None
) -> list[LayerSummary]:
    """Each layer as the plan has it. Only the `finished` model shows which of those meant for FP16 became so."""
    in_half = None if finished is None else _nodes_in_half(finished)
    foreign = {} if finished is None else _foreign_formats(finished)
    summaries = []
    for layer in plan.layers:
        reason = layer.float_reason
        if reason == LEFT_FOR_FP16:
            reason = None if in_half is None or layer.name in in_half else UNSAFE_IN_FP16
        layer_format = None if reason else foreign.get(layer.name, layer.format)
        summaries.append(
            LayerSummary(
                layer.name,
                layer.op,
                layer.weighted,
                int8=layer_format == "int8",
                float_reason=reason,
                multiply_adds=multiply_adds.get(layer.name),
                format=layer_format,
            )
        )
    return summaries


def _foreign_formats(model: Model) -> dict[str, str]:
    """The layers that came with quantizers of no format of onnxq's, each with its type, such as int16."""
    encodings = {node.name: layer_encoding(node) for node in model.nodes() if node.kind in LAYER_OPS}
    return {name: encoding.name for name, encoding in encodings.items() if encoding and not encoding.is_supported}


def _nodes_in_half(model: Model) -> set[str]:
    return {
        node.name for node in model.nodes() if any(tensor.dtype == FLOAT16 for tensor in (*node.inputs, *node.outputs))
    }


def _uncounted_ops(layers: list[LayerSummary], model: Model) -> dict[str, int]:
    """By op, the nodes that may hold compute, and that the share of multiply-adds leaves out."""
    if int8_share(layers) is None:  # nothing was counted
        return {}
    ops = [layer.op for layer in layers if layer.multiply_adds is None]
    ops += [node.op for node in unknown_ops(model)]
    return dict(Counter(ops))


def _rewrite_counts(rewrites: Sequence[Rewrite], prepared: PreparedModel) -> dict[str, int]:
    added = [rewrite for rewrite in rewrites if not rewrite.folded]
    rotations = [rewrite for rewrite in rewrites if rewrite.block]
    return {
        "folded": len(rewrites) - len(added),
        "added_mul": sum(rewrite.factors is not None for rewrite in added),
        "added_add": sum(rewrite.shifts is not None for rewrite in added),
        "per_token_layers": sum(len(rewrite.consumers) for rewrite in rewrites if rewrite.kind == PER_TOKEN),
        "rotations": len(rotations),
        "rotation_multiply_adds": _rotation_multiply_adds(rotations, prepared),
        "rotation_kernels": KERNELS_PER_ROTATION * len(rotations),
    }


def _rotation_multiply_adds(rotations: Sequence[Rewrite], prepared: PreparedModel) -> int:
    """A layer has one multiply-add for each input value and output channel. Its rotation has `block` for each value."""
    nodes = prepared.model.nodes_by_name()
    total = 0.0
    for rotation in rotations:
        name = rotation.consumers[0]
        _, output_channels = channel_counts(as_layer(nodes[name]))
        input_values = prepared.multiply_adds.get(name, 0) / output_channels
        total += input_values * (rotation.block or 0)
    return round(total)
