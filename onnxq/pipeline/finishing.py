"""From a candidate to a checked model, with its scale table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxq.checks import findings_of
from onnxq.data.dims import axis_ranges
from onnxq.data.profile import DataProfile
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.graph.layers import LAYER_OPS
from onnxq.graph.per_token import biased_result
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.graph.shapes import clear_conflicting_axis_names
from onnxq.graph.twins import share_equal_constants
from onnxq.passes.barriers import add_barriers
from onnxq.passes.boundary import Cut
from onnxq.passes.candidate import Candidate
from onnxq.passes.existing import existing_rows
from onnxq.pipeline.data_split import DataSplit
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.remainder import Remainder
from onnxq.pipeline.request import Request
from onnxq.refine.rewrites.applying import apply_rewrites
from onnxq.results.findings import Finding
from onnxq.runtime.ort_versions import highest_ir_version
from onnxq.storage.build_profile import build_profile
from onnxq.storage.metadata import profile_entries, read_metadata, recorded_profile, write_metadata
from onnxq.storage.table import Rewrite, Table, TableRow
from onnxq.targets import target_named


@dataclass(frozen=True)
class Finished:
    """A model that is ready to save, with its scale table and the target's warnings."""

    model: Model
    table: Table
    findings: list[Finding]
    candidate: Candidate
    """What it was made from, as are `profile` and `remainder`."""
    profile: DataProfile
    remainder: Remainder


@dataclass(frozen=True)
class Finisher:
    """What it takes to finish any candidate of one job. Budgets and tuning finish many."""

    prepared: PreparedModel
    profile: DataProfile
    """The input shapes that the model is for."""
    remainder: Remainder

    def finish(self, candidate: Candidate) -> Finished:
        """Emit a candidate, convert its remainder, and check it against the target's rules."""
        settings = candidate.settings
        source = self.prepared.source
        source_metadata = read_metadata(source)
        rewrites = _needed_rewrites(candidate)
        if len(rewrites) < len(candidate.rewrites):
            rewritten, _ = apply_rewrites(self.prepared.model, rewrites)
            candidate = replace(candidate, model=rewritten)
        model, rows = candidate.emit()
        if not rows and source_metadata.get("target") == settings.target and settings.format != "fp16":
            # onnxq wrote the source for this target, and there is nothing to add.
            model = source.copy()
            rows = existing_rows(source)
            changes = profile_entries(self.profile) if self.profile.declared else {}
            if settings.max_batch:
                changes["max_batch"] = settings.max_batch
            if changes:
                write_metadata(model, **source_metadata | changes)
        else:
            rows = existing_rows(candidate.model) + rows
            self._fit_to_target(model, candidate)
            self._write_metadata(model, candidate, rows, rewrites)
        findings = _checked(model, settings.target)
        table = Table(
            rows,
            settings.to_json(),
            rewrites,
            candidate.plan.float_reasons,
            label="",
            unrecorded_rewrites=bool(source_metadata.get("rewritten")),
        )
        return Finished(model, table, findings, candidate, self.profile, self.remainder)

    def model_of(self, candidate: Candidate) -> Model:
        """The finished model alone."""
        return self.finish(candidate).model

    def _fit_to_target(self, model: Model, candidate: Candidate) -> None:
        """Convert the remainder of an emitted model, and add what the target needs to run it right and fused."""
        settings = candidate.settings
        target = target_named(settings.target)
        if settings.remainder == "fp16":
            from onnxq.passes.half import convert_to_half  # scipy.sparse takes long to import

            # In the other formats, an excluded node is part of the remainder.
            excluded = candidate.plan.excluded if settings.format == "fp16" else ()
            convert_to_half(model, self.remainder.magnitudes, {*excluded, *self.remainder.too_coarse})
        share_equal_constants(model, kept_apart=target.constants_of_one_branch(model))
        add_barriers(model)
        if target.is_tensorrt:
            shield_recurrent_ops(model)
        for layer_format in target.formats.values():
            layer_format.keep_fused(model)
        model.header.ir_version = min(model.header.ir_version, highest_ir_version())
        clear_conflicting_axis_names(model, self.profile.shapes)

    def _write_metadata(
        self, model: Model, candidate: Candidate, rows: Sequence[TableRow], rewrites: Sequence[Rewrite]
    ) -> None:
        settings = candidate.settings
        # A job in FP16 has quantizers only if overrides or the source bring them. The file then counts as theirs.
        layer_format = rows[0].format if rows and settings.format == "fp16" else settings.format
        write_metadata(
            model,
            target=settings.target,
            **profile_entries(self.profile),
            max_batch=settings.max_batch,
            format=layer_format,
            float=candidate.plan.float_reasons if rows else {},
            rewritten=bool(rewrites or read_metadata(self.prepared.source).get("rewritten")),
            full_range_weights=settings.full_range_weights,
            changed=_changed_layer_outputs(candidate),
        )


def input_profile(source: Model, split: DataSplit, request: Request) -> DataProfile:
    """The input shapes that were seen: by the saved statistics, else by calibration, else when the source was made.

    The ranges of `--dim` replace them.
    """
    profile = split.calibration.samples.profile if split.calibration else recorded_profile(source)
    if request.stats is not None:
        profile = replace(DataProfile.between(request.stats.shapes, profile.integers), left_over=profile.left_over)
    declared = dict(axis_ranges(source, request.dim))
    for samples in split.all_samples:
        declared |= samples.profile.declared
    if declared and not profile.lengths:
        profile = DataProfile.between(build_profile(source, declared=declared).shapes)
    return replace(profile, declared=declared)


def rejoined(front: Finished, cut: Cut) -> Finished:
    """Reattach the part of the graph that onnxruntime cannot run. Its layers stay float."""
    later_reasons = {layer.name: layer.float_reason or "" for layer in cut.later_layers}
    table = replace(front.table, float_layers=(front.table.float_layers or {}) | later_reasons)
    return replace(front, model=cut.rejoined(front.model), table=table)


def _needed_rewrites(candidate: Candidate) -> list[Rewrite]:
    """The rewrites to keep. One that adds nodes is dropped if all its layers are now float."""
    plan = candidate.plan
    quantized = {layer.name for layer in plan.layers if layer.is_quantized}
    return [
        rewrite
        for rewrite in candidate.rewrites
        if rewrite.folded or rewrite.tensor in plan.sites or quantized.intersection(rewrite.consumers)
    ]


def _checked(model: Model, target: str) -> list[Finding]:
    """The target's warnings about a model, or an error if it would refuse what onnxq wrote."""
    findings = findings_of(model, target_named(target))
    for finding in findings:
        # An op that the parser lacks came with the source. The summary names it, and the user may yet replace it.
        if finding.severity == "error" and finding.rule != "op":
            where = "" if finding.node is None else f" at node {finding.node!r}"
            raise Error(f"{model.label}: the target {target} refuses it{where}: {finding.message}. {finding.fix}")
    return findings


def _changed_layer_outputs(candidate: Candidate) -> dict[str, object]:
    """What the rewrites did to the layers' outputs, which `compare --layers` must undo."""
    changed = dict(read_metadata(candidate.model).get("changed", {}))
    if not candidate.transforms:
        return changed
    outputs = [biased_result(node).name for node in candidate.model.nodes() if node.kind in LAYER_OPS]
    return changed | {name: candidate.transforms[name].to_json() for name in outputs if name in candidate.transforms}
