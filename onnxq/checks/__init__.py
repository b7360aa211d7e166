"""Whether a Q/DQ model keeps a target's rules."""

from onnxq.checks.form import form_findings
from onnxq.graph.ir import Model
from onnxq.passes.barriers import remove_barriers
from onnxq.passes.prepare import for_inspection
from onnxq.results.findings import Finding
from onnxq.targets.base import Target


def findings_of(source: Model, target: Target) -> list[Finding]:
    """Every breach of a target's rules in a model, errors first."""
    model = for_inspection(source)
    remove_barriers(model)  # they would hide the placement round them
    found = dict.fromkeys([*form_findings(model, target), *target.fusion_findings(model)])
    return sorted(found, key=lambda finding: finding.severity)
