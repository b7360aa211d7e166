"""From the quantized models of a folder to a model and a scale table for each of its files, and one summary."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxq.data.profile import DataProfile
from onnxq.graph.decoders import one_branch
from onnxq.graph.ir import Model
from onnxq.model_folder.layout import FolderLayout
from onnxq.model_folder.model_files import ModelFile
from onnxq.options.recipe import Recipe
from onnxq.pipeline.quantize import Outcome
from onnxq.results.summary import Summary
from onnxq.storage.metadata import profile_entries, read_metadata, write_metadata
from onnxq.storage.table import Table


@dataclass(frozen=True)
class WrittenModel:
    """What goes into one model's file, and those beside it."""

    model: Model
    table: Table
    recipe: Recipe | None = None


def written_models(
    layout: FolderLayout, encoder: Outcome | None, main: Outcome, profiles: Mapping[bool, DataProfile]
) -> dict[str, WrittenModel]:
    """By their paths inside the folder. `profiles` has the shapes that a decoder saw, without its cache and with it."""
    written = {}
    if layout.encoder is not None and encoder is not None:
        written[layout.name_of(layout.encoder)] = WrittenModel(encoder.model, encoder.table, encoder.recipe)
    for role, file in layout.main.items():
        if role == "merged" or len(layout.main) == 1:
            written[layout.name_of(file)] = WrittenModel(main.model, main.table, main.recipe)
        else:
            written[layout.name_of(file)] = _branch_for(file, main, profiles.get(role == "later steps"))
    return written


def _branch_for(file: ModelFile, decoder: Outcome, profile: DataProfile | None) -> WrittenModel:
    """One step's file is a branch of the merged decoder, so that both forms give the same texts."""
    model = one_branch(decoder.model, file.inputs, file.outputs, has_cache=file.role == "later steps")
    if profile is not None:
        profile = replace(profile, declared=decoder.declared)
        write_metadata(model, **read_metadata(model) | profile_entries(profile))

    nodes = model.nodes_by_name()
    table = decoder.table
    rows = [replace(row, consumers=[name for name in row.consumers if name in nodes]) for row in table.rows]
    table = replace(
        table,
        rows=[row for row in rows if row.consumers],
        rewrites=[rewrite for rewrite in table.rewrites if any(name in nodes for name in rewrite.consumers)],
        float_layers={name: reason for name, reason in (table.float_layers or {}).items() if name in nodes},
    )
    return WrittenModel(model, table)


def joint_summary(layout: FolderLayout, encoder: Summary, decoder: Summary) -> Summary:
    """The summary of an encoder and a decoder, before they are judged together."""
    assert layout.encoder is not None
    parts = {layout.name_of(layout.encoder): encoder, layout.name_of(layout.preferred): decoder}
    layers = []
    findings = []
    warnings = []
    for name, part in parts.items():
        layers += [replace(layer, name=f"{name}: {layer.name}") for layer in part.layers]
        findings += [replace(finding, message=f"in {name}, {finding.message}") for finding in part.findings]
        warnings += part.warnings
    return Summary(
        target=decoder.target,
        format=decoder.format,
        opset=max(encoder.opset, decoder.opset),
        layers=layers,
        calibration_samples=0,
        left_over_samples=0,
        judged_on=None,
        comparison=None,
        dynamic_shapes=encoder.dynamic_shapes,
        findings=sorted(findings, key=lambda finding: finding.severity),
        rewrites={kind: count + encoder.rewrites[kind] for kind, count in decoder.rewrites.items()},
        warnings=list(dict.fromkeys(warnings)),
        int8_embeddings=encoder.int8_embeddings + decoder.int8_embeddings,
        uncounted=dict(Counter(encoder.uncounted) + Counter(decoder.uncounted)),
        size=encoder.size + decoder.size,
        source_size=encoder.source_size + decoder.source_size,
        hardware=list(dict.fromkeys(encoder.hardware + decoder.hardware)),
        too_coarse_for_fp16=encoder.too_coarse_for_fp16 + decoder.too_coarse_for_fp16,
        parts=parts,
    )
