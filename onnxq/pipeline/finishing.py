"""From a candidate to a checked model, with its scale table."""

from dataclasses import dataclass, replace

from onnxq.checks import findings_of
from onnxq.data.profile import DataProfile
from onnxq.errors import Error
from onnxq.graph.ir import Model
from onnxq.graph.layers import LAYER_OPS
from onnxq.graph.load import release_sidecars
from onnxq.graph.per_token import biased_result
from onnxq.graph.recurrent import shield_recurrent_ops
from onnxq.graph.shapes import clear_conflicting_axis_names
from onnxq.options.recipe import recipe_json
from onnxq.passes.barriers import add_barriers
from onnxq.passes.candidate import Candidate
from onnxq.passes.existing import existing_rows
from onnxq.pipeline.preparation import PreparedModel
from onnxq.pipeline.remainder import Remainder
from onnxq.refine.rewriting import apply_rewrites
from onnxq.results.findings import Finding
from onnxq.runtime.session import highest_ir_version
from onnxq.storage.metadata import profile_entries, read_metadata, write_metadata
from onnxq.storage.table import Table
from onnxq.targets import target_named


@dataclass(frozen=True)
class Finished:
    """A model that is ready to save, with its scale table and the target's warnings."""

    model: Model
    table: Table
    findings: list[Finding]


def finish(prepared: PreparedModel, candidate: Candidate, profile: DataProfile, remainder: Remainder) -> Finished:
    """Emit a candidate, convert its remainder, and check it against the target's rules."""
    recipe, plan = candidate.settings, candidate.plan
    quantized = {layer.name for layer in plan.layers if layer.is_quantized}
    rewrites = [x for x in candidate.rewrites if x.folded or x.tensor in plan.sites or quantized & {*x.consumers}]
    if len(rewrites) < len(candidate.rewrites):  # a Mul before a float layer would only cost time
        candidate = replace(candidate, model=apply_rewrites(prepared.model, rewrites)[0])
    model, rows = candidate.emit()
    is_own = read_metadata(prepared.source).get("target") == recipe.target
    if not rows and is_own and recipe.format != "fp16":  # onnxq wrote it, and it is whole
        model, rows = prepared.source.copy(), existing_rows(prepared.source)
        if recipe.max_batch:
            write_metadata(model, **read_metadata(model) | {"max_batch": recipe.max_batch})
    else:
        rows = existing_rows(candidate.model) + rows
        _finalize(model, candidate, remainder)
        clear_conflicting_axis_names(model, profile.shapes)
        write_metadata(
            model,
            target=recipe.target,
            **profile_entries(profile),
            max_batch=recipe.max_batch,
            format=rows[0].format if rows and recipe.format == "fp16" else recipe.format,
            float=plan.float_reasons if rows else {},
            rewritten=bool(rewrites or read_metadata(prepared.source).get("rewritten")),
            full_range_weights=recipe.full_range_weights,
            changed=_changed_layer_outputs(candidate),
        )
    findings = findings_of(model, target_named(recipe.target))
    # An op that the parser lacks came with the source. The summary names it, and the user may yet replace it.
    if errors := [finding for finding in findings if finding.severity == "error" and finding.rule != "op"]:
        first, where = errors[0], "" if errors[0].node is None else f" at node {errors[0].node!r}"
        raise Error(f"{model.label}: the target {recipe.target} refuses it{where}: {first.message}. {first.fix}")
    release_sidecars(prepared.source)  # onnxruntime is about to expand every weight to float again
    unrecorded = bool(read_metadata(prepared.source).get("rewritten"))
    return Finished(model, Table(rows, recipe_json(recipe), rewrites, plan.float_reasons, "", unrecorded), findings)


def _finalize(model: Model, candidate: Candidate, remainder: Remainder) -> None:
    if candidate.settings.remainder == "fp16":
        from onnxq.passes.half import convert_to_half  # scipy.sparse takes long to import

        # Elsewhere, to exclude a node is to leave it to the remainder.
        kept_wide = candidate.plan.excluded if candidate.settings.format == "fp16" else ()
        convert_to_half(model, remainder.magnitudes, {*kept_wide, *remainder.too_coarse})
    add_barriers(model)
    if target_named(candidate.settings.target).is_tensorrt:
        shield_recurrent_ops(model)
    for layer_format in target_named(candidate.settings.target).formats.values():
        layer_format.keep_fused(model)
    model.header.ir_version = min(model.header.ir_version, highest_ir_version())


def _changed_layer_outputs(candidate: Candidate) -> dict[str, object]:
    """The transforms of the layers' outputs, which `compare --layers` needs to undo them."""
    changes = candidate.transforms
    changed: dict[str, object] = {}
    for node in candidate.model.nodes() if changes else ():
        if node.kind in LAYER_OPS:
            name = biased_result(node).name
            changed |= {name: changes[name].to_json()} if name in changes else {}
    return {**read_metadata(candidate.model).get("changed", {}), **changed}
