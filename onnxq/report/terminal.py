"""Results as text for a terminal."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from onnxq.errors import printable
from onnxq.report.wording import JUDGED_ON, decibels, float_layers, left_over_note, percent
from onnxq.results.comparison import Comparison, OutputError
from onnxq.results.findings import CheckResult, Finding
from onnxq.results.sensitivity import LayerSensitivity, Sensitivity
from onnxq.results.summary import FAR_DB, LayerSummary, PlanResult, SavedFiles, Summary

_MOST_NAMES = 3
_MOST_OUTPUTS = 12
_MOST_FINDINGS = 10  # of one rule


def summary_text(summary: Summary, saved: SavedFiles) -> str:
    """What `quantize` prints."""
    share = "" if summary.int8_share is None else f", {summary.int8_share:.1f}% of multiply-adds"
    lines = [f"INT8: {_layer_counts(summary.layers)}{share}"]
    lines += [printable(f"Float: {why}: {_some(names)}") for why, names in float_layers(summary.layers).items()]
    if summary.calibration_samples:
        lines.append(f"Calibrated on {summary.calibration_samples} samples{left_over_note(summary.left_over_samples)}")
    lines += summary_notes(summary)
    lines += map(_finding_line, summary.findings[:_MOST_NAMES])
    if (result := summary.comparison) is not None:
        lines += ["", f"Error against FP32, on {result.samples} {JUDGED_ON[summary.judged_on or '']}:"]
        lines += _error_lines(result, _MOST_OUTPUTS)
        if summary.is_far:
            lines += [
                "",
                f"WARNING: the result is FAR FROM FP32: {printable(result.worst.name)} has {result.sqnr_db:.1f} dB, "
                f"under {FAR_DB:g}. Do not deploy it untested.",
                "`onnxq sensitivity` finds the layers that hurt, and --min-sqnr leaves them in float.",
            ]
    size, source_size = (tqdm.format_sizeof(count, "B") for count in (saved.size, saved.source_size))
    written = [f"Wrote {saved.model}: {size}, from {source_size}", *(f"Wrote {path}" for path in saved.others)]
    return "\n".join(
        [*lines, "", *map(printable, written), *_warning_lines(saved.warnings), *map(printable, saved.usage)]
    )


def summary_notes(summary: Summary) -> list[str]:
    """What refinement kept, and whatever else the user should know of."""
    lines, counts = [], summary.rewrites
    if summary.trials:
        first, *others = summary.trials
        steps = ", ".join(f"{x.technique} {decibels(x.sqnr_db)}{'' if x.kept else ' (dropped)'}" for x in others)
        lines.append(f"Refined, in dB: {first.technique} {decibels(first.sqnr_db)}, {steps}")
    if any(counts.values()):
        added = f"{counts['added_mul']} Mul and {counts['added_add']} Add nodes added"
        lines.append(f"Smoothing and centring: {counts['folded']} folded into weights, {added}")
    if summary.missing_shards:
        lines.append(f"WARNING: the statistics lack the shards {_some(summary.missing_shards)}")
    if drifts := sorted(summary.drifts, key=lambda x: (not x.matters, -x.clipped_percent, -x.unused_percent)):
        lines.append(f"Weight drift from the frozen scales, worst of {len(drifts)} layers first:")
        lines += [
            printable(f"  {x.layer}: {x.clipped_percent:.3f}% clipped, {x.unused_percent:.1f}% of the range unused")
            for x in drifts[: max(_MOST_NAMES, min(sum(x.matters for x in drifts), _MOST_FINDINGS))]
        ]
        if count := sum(drift.matters for drift in drifts):
            lines += [f"WARNING: {count} weight(s) have drifted from their scales. --refresh-weight-scales mends that"]
    return lines + _warning_lines(summary.warnings)


def sensitivity_text(result: Sensitivity) -> str:
    """What `sensitivity` prints."""
    columns: dict[str, Callable[[LayerSensitivity], str]] = {
        "layer": lambda x: x.name + (f" (+{len(x.members) - 1})" if x.members[1:] else ""),
        "op": lambda x: x.op,
        "output dB": lambda x: decibels(x.sqnr_db),
        **({"agreement": lambda x: percent(x.agreement)} if result.rank_by == "agreement" else {}),
        **({"top-1": lambda x: percent(x.accuracy)} if result.together.accuracy else {}),
        "own dB": lambda x: decibels(x.own_sqnr_db),
        "weight dB": lambda x: decibels(x.weight_sqnr_db),
        "input dB": lambda x: decibels(x.activation_sqnr_db),
        "clipped": lambda x: "-" if x.clipped_percent is None else f"{x.clipped_percent:.4f}%",
        "compute": lambda x: percent(x.multiply_add_percent),
    }
    together = f"{decibels(result.together.sqnr_db)} dB, with {result.int8_share:.1f}% of multiply-adds in INT8"
    lines = [
        f"One layer in INT8 at a time, most harmful first, on {result.samples} {JUDGED_ON[result.judged_on or '']}.",
        "",
        table(list(columns), [[cell(layer) for cell in columns.values()] for layer in result.layers], left=2),
        "",
        *(["(+N): with N more layers that share its quantizer."] if any(x.members[1:] for x in result.layers) else []),
        f"All together: {together}.",
        *_warning_lines(result.warnings),
    ]
    return "\n".join(lines)


def comparison_text(result: Comparison, layers: bool) -> str:
    """What `compare` prints."""
    counts = f"{result.int8_layers} of {result.weighted_layers} weighted layers are INT8"
    lines = [f"{result.samples} samples{left_over_note(result.left_over_samples)}; {counts}", ""]
    lines += _error_lines(result, None)
    if layers:
        rows = [(x.name, x.op, decibels(x.sqnr_db), f"{x.cosine:.5f}", f"{x.max_abs_error:.4g}") for x in result.layers]
        lines += ["", table(("layer", "op", "SQNR dB", "cosine", "largest error"), rows, left=2)]
    return "\n".join([*lines, *(f"FAILED: {printable(failure)}" for failure in result.failures)])


def check_text(result: CheckResult) -> str:
    """What `check` prints."""
    by_rule: dict[tuple[str, str], list[Finding]] = {}
    for finding in result.findings:
        by_rule.setdefault((finding.severity, finding.rule), []).append(finding)
    lines: list[str] = []
    for (_, rule), findings in by_rule.items():
        lines += map(_finding_line, findings[:_MOST_FINDINGS])
        if len(findings) > _MOST_FINDINGS:
            lines.append(f"  and {len(findings) - _MOST_FINDINGS} more of [{rule}], which --json lists")
    errors = sum(finding.severity == "error" for finding in result.findings)
    lines.append(
        f"{'Passed' if result.passed else 'FAILED'} for {result.target}: {errors} error(s), "
        f"{len(result.findings) - errors} warning(s); {result.int8_layers} of {result.weighted_layers} weighted layers "
        f"are INT8{'; it builds with TensorRT-RTX' if result.built else ''}"
    )
    return "\n".join(lines)


def plan_text(result: PlanResult) -> str:
    """What `plan` prints."""
    rows = [(x.name, x.op, "INT8" if x.int8 else f"float: {x.float_reason}") for x in result.layers]
    readers = []
    for one in result.quantizers:
        limit = one.method if one.amax is None else f"amax {one.amax:g}"
        readers.append((one.tensor, limit, one.bits, _some(one.consumers), _some(one.shares_scale_with)))
    layers = table(("layer", "op", "runs in"), rows, left=3)
    quantizers = table(("quantized activation", "range", "bits", "read by", "shares its scale with"), readers, left=5)
    total = f"INT8 for {result.target}: {_layer_counts(result.layers)}"
    return "\n".join([layers, "", quantizers, "", total, *_warning_lines(result.warnings)])


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], left: int) -> str:
    """A text table whose first `left` columns hold names, and the rest numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    alignment = ["left" if column < left else "right" for column in range(len(headers))] if cells else None
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment)


def _error_lines(result: Comparison, most: int | None) -> list[str]:
    def row(name: str, error: OutputError) -> tuple[str, ...]:
        figures = decibels(error.sqnr_db), f"{error.cosine:.5f}", f"{error.max_abs_error:.4g}"
        return (name, *figures, percent(error.agreement))

    shown = result.outputs
    if most is not None and len(shown) > most:
        shown = sorted(shown, key=lambda output: min(one.sqnr_db for one in (output, *output.parts)))[:most]
    rows = [x for one in shown for x in (row(one.name, one), *(row(f"- part {p.name}", p) for p in one.parts))]
    lines = [table(("output", "SQNR dB", "cosine", "largest error", "agreement"), rows, left=1)]
    if len(shown) < len(result.outputs):
        lines.append(f"These are the worst of {len(result.outputs)} outputs.")
    lines += [
        f"{printable(output.name)} had another shape in {output.shape_mismatches} run(s), which counts as wholly wrong."
        for output in shown
        if output.shape_mismatches
    ]
    if (top := result.accuracy) is not None:
        lines.append(f"Top-1: {top.fp32:.2f}% in FP32, {top.quantized:.2f}% quantized ({0.0 - top.drop:+.2f} points)")
    return lines


def _layer_counts(layers: Sequence[LayerSummary]) -> str:
    counts = []
    for weighted, kind in ((True, "weighted layers"), (False, "other layers")):
        if chosen := [layer.int8 for layer in layers if layer.weighted == weighted]:
            counts.append(f"{sum(chosen)} of {len(chosen)} {kind}")
    return ", ".join(counts) or "no layers"


def _warning_lines(warnings: Iterable[str]) -> list[str]:
    return [printable(f"WARNING: {warning}") for warning in warnings]


def _finding_line(finding: Finding) -> str:
    where = "" if finding.node is None else f" node {finding.node!r}:"
    return printable(f"{finding.severity} [{finding.rule}]{where} {finding.message}. {finding.fix}")


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest
