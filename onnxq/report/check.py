"""The terminal text of `check`."""

from collections.abc import Mapping, Sequence

from onnxq.errors import printable
from onnxq.report.lines import counts_by_format, finding_line, first_names
from onnxq.results.findings import CheckResult, Finding, KernelPlan
from onnxq.results.printed import text_of

_MOST_FINDINGS = 10  # of one rule


@text_of.register(CheckResult)
def check_text(result: CheckResult) -> str:
    """What `check` prints."""
    if result.parts:
        return "\n\n".join(f"{printable(name)}:\n{check_text(part)}" for name, part in result.parts.items())
    lines = _finding_lines(result.findings)
    if result.kernels is not None:
        lines += _kernel_lines(result.kernels)
    lines += result.hardware
    lines.append(_outcome_line(result))
    return "\n".join(lines)


def _finding_lines(findings: Sequence[Finding]) -> list[str]:
    by_rule: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        by_rule.setdefault((finding.severity, finding.rule), []).append(finding)
    lines = []
    for (_, rule), alike in by_rule.items():
        lines += [finding_line(finding) for finding in alike[:_MOST_FINDINGS]]
        if len(alike) > _MOST_FINDINGS:
            lines.append(f"  and {len(alike) - _MOST_FINDINGS} more of [{rule}], which --json lists")
    return lines


def _kernel_lines(plan: KernelPlan) -> list[str]:
    lines = [
        f"Kernel plan for {plan.gpu}: {plan.total} kernels. A plan is not a timing: `onnxq bench` measures speed.",
        f"  kernels of convolutions and products: {_counts_by_type(plan.matrix)}",
    ]
    layers_by_type: dict[str | None, list[str]] = {}
    for name, dtype in plan.layers.items():
        layers_by_type.setdefault(dtype, []).append(name)
    for dtype, names in layers_by_type.items():
        where = f"in {dtype}" if dtype else "that no kernel names"
        lines.append(printable(f"  {len(names)} layer(s) {where}: {first_names(names)}"))
    if plan.attention or plan.unfused_attention:
        lines.append(f"  fused attention: {_counts_by_type(plan.attention)}; unfused: {len(plan.unfused_attention)}")
    return lines


def _counts_by_type(counts: Mapping[str, int]) -> str:
    commonest_first = sorted(counts, key=lambda dtype: -counts[dtype])
    return ", ".join(f"{counts[dtype]} in {dtype}" for dtype in commonest_first) or "none"


def _outcome_line(result: CheckResult) -> str:
    outcome = "Passed" if result.passed else "FAILED"
    errors = sum(finding.severity == "error" for finding in result.findings)
    warnings = len(result.findings) - errors
    line = f"{outcome} for {result.target}: {errors} error(s), {warnings} warning(s); {counts_by_format(result)}"
    if result.built:
        line += "; it builds with TensorRT-RTX"
    return line
