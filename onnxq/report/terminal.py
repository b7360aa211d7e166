"""Results as text for a terminal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from onnxq.errors import printable, shortened
from onnxq.report.wording import (
    JUDGED_ON,
    SQNR_LEGEND,
    agreement_of,
    choice_notes,
    decibels,
    float_layers,
    input_ranges,
    left_over_note,
    padding_note,
    percent,
    raw_note,
    score_details,
    size_text,
    speed_lines,
)
from onnxq.results.comparison import Comparison, OutputError
from onnxq.results.findings import CheckResult, Finding, KernelPlan
from onnxq.results.printed import text_of
from onnxq.results.sensitivity import LayerSensitivity, Sensitivity
from onnxq.results.summary import RESCUED, LayerSummary, PlanResult, SavedFiles, Summary
from onnxq.targets.formats import spelled

_MOST_NAMES, _MOST_RESCUED = 3, 16
_MOST_OUTPUTS, _MOST_PARTS, _MOST_INPUTS = 6, 4, 4
_LONGEST_LAYER = 80
_MOST_FINDINGS = 10  # of one rule


def brief_text(summary: Summary, saved: SavedFiles) -> str:
    """What `quantize` prints: the score, the verdict, what is quantized, every warning, and the files."""
    result = summary.comparison
    lines = []
    if result is not None:
        if result.task is None:
            lines.append(_sqnr_line(result, summary.judged_on))
        lines += [*_verdict_lines(result, summary.judged_on), ""]
    lines += _share_lines(summary)
    lines += speed_lines(summary)
    lines += _calibration_lines(summary)
    if result is not None:
        lines += map(printable, result.notes)
        if result.output_mask:
            lines.append(printable(padding_note(result)))
    lines += summary.hardware
    lines += _cautions(summary)
    lines += map(_finding_line, summary.findings[:_MOST_NAMES])
    lines.append("--verbose adds the float layers, the refinement and each output's error.")
    lines += ["", *_file_lines(saved)]
    if result is not None:
        lines += _failure_lines(result)
    return "\n".join(lines)


@text_of.register(Summary)
def summary_text(summary: Summary, saved: SavedFiles | None = None) -> str:
    """What `quantize --verbose` prints."""
    result = summary.comparison
    lines = []
    if result is not None:
        lines += [*_verdict_lines(result, summary.judged_on), ""]
    lines += _share_lines(summary)
    lines += speed_lines(summary)
    lines += _float_lines(summary)
    lines += _calibration_lines(summary)
    if result is not None:
        lines += _input_lines(result)
    lines += summary_notes(summary)
    lines += map(_finding_line, summary.findings[:_MOST_NAMES])
    if result is not None:
        lines += ["", f"Error against FP32, on {result.samples} {JUDGED_ON[summary.judged_on or '']}:"]
        lines += _error_lines(result)
    if saved is not None:
        lines += ["", *_file_lines(saved)]
    if result is not None:
        lines += _failure_lines(result)
    return "\n".join(lines)


def summary_notes(summary: Summary) -> list[str]:
    """What refinement kept, and whatever else the user should know of."""
    return [*summary.hardware, *_details(summary), *_cautions(summary)]


def _sqnr_line(result: Comparison, judged_on: str | None) -> str:
    measured = f"{decibels(result.sqnr_db)} dB on {result.samples} {JUDGED_ON[judged_on or '']}"
    return f"SQNR: {measured}; very likely at least {decibels(result.sqnr_low_db)}"


def _share_lines(summary: Summary) -> list[str]:
    lines = []
    for name in _formats_of(summary):
        share = "" if summary.int8_share is None else f", {summary.shares.get(name, 0):.1f}% of multiply-adds"
        lines.append(f"{name.upper()}: {_layer_counts(summary.layers, name)}{share}")
    return lines


def _float_lines(summary: Summary) -> list[str]:
    kept = "FP32" if summary.format == "fp16" else "Float"
    lines = []
    for why, names in float_layers(summary.layers).items():
        most = _MOST_RESCUED if why == RESCUED else _MOST_NAMES
        lines.append(printable(f"{kept}: {why}: {_some(names, most)}"))
    return lines


def _calibration_lines(summary: Summary) -> list[str]:
    if not summary.calibration_samples:
        return []
    return [f"Calibrated on {summary.calibration_samples} samples{left_over_note(summary.left_over_samples)}"]


def _file_lines(saved: SavedFiles) -> list[str]:
    written = [f"Wrote {saved.model}: {size_text(saved.size)}, from {size_text(saved.source_size)}"]
    written += [f"Wrote {path}" for path in saved.others]
    return [*map(printable, written), *_warning_lines(saved.warnings), *map(printable, saved.usage)]


def _details(summary: Summary) -> list[str]:
    """What was done to the model. None of it needs the user to act."""
    lines = []
    counts = summary.rewrites
    if summary.trials:
        first, *others = summary.trials
        steps = ", ".join(f"{x.technique} {decibels(x.sqnr_db)}{'' if x.kept else ' (dropped)'}" for x in others)
        lines.append(f"Refined, in dB: {first.technique} {decibels(first.sqnr_db)}, {steps}")
    if any(counts.get(key) for key in ("folded", "added_mul", "added_add")):
        added = f"{counts['added_mul']} Mul and {counts['added_add']} Add nodes added"
        lines.append(f"Smoothing and centring: {counts['folded']} folded into weights, {added}")
    if counts.get("per_token_layers"):
        lines.append(f"Per-token scales: {counts['per_token_layers']} layer(s). --static-scales does without them")
    if counts.get("rotations"):
        total = sum(layer.multiply_adds or 0 for layer in summary.layers)
        more = (
            f"{100 * counts['rotation_multiply_adds'] / total:.1f}% more multiply-adds, in float, and " if total else ""
        )
        lines.append(f"Rotations: {counts['rotations']}, which add {more}about {counts['rotation_kernels']} kernels")
    if summary.too_coarse_for_fp16:
        lines.append(printable(f"FP32, as FP16's rounding measured too costly: {_some(summary.too_coarse_for_fp16)}"))
    if summary.int8_embeddings:
        lines.append(printable(f"Embedding tables stored as INT8: {_some(summary.int8_embeddings)}"))
    return lines


def _cautions(summary: Summary) -> list[str]:
    """What the user may have to act on, and so is always shown."""
    lines = []
    if summary.uncounted:
        ops = ", ".join(f"{count} {op}" for op, count in summary.uncounted.items())
        lines.append(printable(f"Not counted in the share of multiply-adds: {ops}"))
    if rescued := sum(layer.float_reason == RESCUED for layer in summary.layers):
        lines.append(
            f"The result was poor, so the {rescued} layer(s) that do the most harm stay in float: "
            f"{summary.rescued_share:.1f}% of multiply-adds. --max-float sets the limit"
        )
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


@text_of.register
def sensitivity_text(result: Sensitivity) -> str:
    """What `sensitivity` prints."""
    columns: dict[str, Callable[[LayerSensitivity], str]] = {
        "layer": lambda x: shortened(x.name, _LONGEST_LAYER) + (f" (+{len(x.members) - 1})" if x.members[1:] else ""),
        "op": lambda x: x.op,
        **({"score": lambda x: percent(x.score)} if result.rank_by == "score" else {}),
        **({"metric": lambda x: f"{x.metric:.6g}"} if result.together.metric is not None else {}),
        "output dB": lambda x: decibels(x.sqnr_db),
        **({"agreement": lambda x: percent(x.agreement)} if result.rank_by == "agreement" else {}),
        **({"top-1": lambda x: percent(x.accuracy)} if result.together.accuracy else {}),
        "own dB": lambda x: decibels(x.own_sqnr_db),
        "weight dB": lambda x: decibels(x.weight_sqnr_db),
        "input dB": lambda x: decibels(x.activation_sqnr_db),
        "clipped": lambda x: "-" if x.clipped_percent is None else f"{x.clipped_percent:.4f}%",
        "compute": lambda x: percent(x.multiply_add_percent),
    }
    names, share = spelled(result.shares), sum(result.shares.values())
    together = f"{decibels(result.together.sqnr_db)} dB, with {share:.1f}% of multiply-adds in {names}"
    lines = [
        f"One layer in {names} at a time, most harmful first, on {result.samples} {JUDGED_ON[result.judged_on or '']}.",
        "",
        table(list(columns), [[cell(layer) for cell in columns.values()] for layer in result.layers], left=2),
        "",
        *(["(+N): with N more layers that share its quantizer."] if any(x.members[1:] for x in result.layers) else []),
        f"All together: {together}.",
        *map(printable, result.together.notes),
        *_verdict_lines(result.together, result.judged_on),
        *_warning_lines(result.warnings),
    ]
    return "\n".join(lines)


@text_of.register(Comparison)
def comparison_text(result: Comparison, layers: bool = True) -> str:
    """What `compare` prints."""
    counts = _counts_by_format(result)
    lines = [
        *_verdict_lines(result, None),
        "",
        f"{result.samples} samples{left_over_note(result.left_over_samples)}; {counts}",
    ]
    lines += [*_input_lines(result), "", *_error_lines(result)]
    if layers and result.layers:
        rows = [
            (shortened(x.name, _LONGEST_LAYER), x.op, decibels(x.sqnr_db), f"{x.cosine:.5f}", f"{x.max_abs_error:.4g}")
            for x in result.layers
        ]
        lines += ["", table(("layer", "op", "SQNR dB", "cosine", "largest error"), rows, left=2)]
    return "\n".join(lines + _failure_lines(result))


@text_of.register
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
    lines += [] if result.kernels is None else _kernel_lines(result.kernels)
    lines += result.hardware
    errors = sum(finding.severity == "error" for finding in result.findings)
    lines.append(
        f"{'Passed' if result.passed else 'FAILED'} for {result.target}: {errors} error(s), "
        f"{len(result.findings) - errors} warning(s); {_counts_by_format(result)}"
        f"{'; it builds with TensorRT-RTX' if result.built else ''}"
    )
    return "\n".join(lines)


@text_of.register
def plan_text(result: PlanResult) -> str:
    """What `plan` prints."""
    rows = [(x.name, x.op, x.format.upper() if x.format else f"float: {x.float_reason}") for x in result.layers]
    readers = []
    for one in result.quantizers:
        limit = one.method if one.amax is None else f"amax {one.amax:g}"
        readers.append((one.tensor, limit, one.bits, _some(one.consumers), _some(one.shares_scale_with)))
    layers = table(("layer", "op", "runs in"), rows, left=3)
    quantizers = table(("quantized activation", "range", "bits", "read by", "shares its scale with"), readers, left=5)
    totals = [f"{x.upper()} for {result.target}: {_layer_counts(result.layers, x)}" for x in _formats_of(result)]
    tables = [layers, "", quantizers, ""] if readers else [layers, ""]
    return "\n".join([*tables, *totals, *result.hardware, *_warning_lines(result.warnings)])


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], left: int) -> str:
    """A text table whose first `left` columns hold names, and the rest numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    alignment = ["left" if column < left else "right" for column in range(len(headers))] if cells else None
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment)


def _verdict_lines(result: Comparison, judged_on: str | None) -> list[str]:
    lines = []
    if (task := result.task) is not None:
        lines.append(f"Score ({task.name}): {task.score:.1f}% {task.measure}")
        lines.append(f"  {score_details(task, judged_on)}")
    if (top := result.accuracy) is not None:
        lines.append(f"Top-1: {top.fp32:.2f}% in FP32, {top.quantized:.2f}% quantized ({0.0 - top.drop:+.2f} points)")
    if result.metric is not None:
        lines.append(f"Your metric: {result.metric:.6g}")
    lines += [f"Verdict: {result.verdict}. {result.verdict_reason}", f"Next: {result.next_step}"]
    lines += [raw_note(result)] if result.raw_because else []
    return [*map(printable, lines), *_warning_lines(x for x in result.warnings if x not in result.verdict_reason)]


def _failure_lines(result: Comparison) -> list[str]:
    return [f"FAILED: {printable(failure)}" for failure in result.failures]


def _input_lines(result: Comparison) -> list[str]:
    ranges = input_ranges(result)
    rest = f"; and {len(ranges) - _MOST_INPUTS} more" if len(ranges) > _MOST_INPUTS else ""
    lines = [f"Inputs: {'; '.join(ranges[:_MOST_INPUTS])}{rest}"] if ranges else []
    return list(map(printable, lines + result.notes))


def _error_lines(result: Comparison) -> list[str]:
    def row(name: str, error: OutputError) -> tuple[str, ...]:
        figures = (
            decibels(error.sqnr_db),
            decibels(error.sqnr_low_db),
            f"{error.cosine:.5f}",
            f"{error.max_abs_error:.4g}",
        )
        return (name, *figures, *([percent(agreement_of(error, result))] if has_agreement else []))

    counted = [(shortened(x.name), x) for x in result.outputs if x.counts]
    counted += [(f"{shortened(x.name)}, before {choice.op}", x) for choice in result.choices for x in choice.inputs]
    shown = _worst(counted, _MOST_OUTPUTS)
    has_agreement = any(agreement_of(error, result) is not None for _, error in shown)
    rows = []
    for name, error in shown:
        parts = [(f"- part {shortened(part.name)}", part) for part in error.parts]
        rows += [row(name, error), *(row(*pair) for pair in _worst(parts, _MOST_PARTS))]
    headers = ["output", "SQNR dB", "at least", "cosine", "largest error", *["agreement"] * has_agreement]
    lines = [f"These are the worst of {len(counted)} outputs. --json lists all."] if len(shown) < len(counted) else []
    lines += [
        f"{name} had another shape in {error.shape_mismatches} run(s), which count as wholly wrong."
        for name, error in shown
        if error.shape_mismatches
    ]
    if others := [output.name for output in result.outputs if not output.counts]:
        lines.append(f"Not counted, as state or as the result of a choice: {_some(others)}")
    lines += [padding_note(result)] if result.output_mask else []
    return [table(headers, rows, left=1), SQNR_LEGEND, *map(printable, lines + choice_notes(result))]


def _worst(named: list[tuple[str, OutputError]], most: int) -> list[tuple[str, OutputError]]:
    if len(named) <= most:
        return named
    return sorted(named, key=lambda pair: min(one.sqnr_db for one in (pair[1], *pair[1].parts)))[:most]


def _kernel_lines(plan: KernelPlan) -> list[str]:
    def by_type(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count} in {name}" for name, count in sorted(counts.items(), key=lambda x: -x[1]))

    names: dict[str, list[str]] = {}
    for name, dtype in plan.layers.items():
        names.setdefault(f"in {dtype}" if dtype else "not in the plan", []).append(name)
    lines = [
        f"Kernel plan for {plan.gpu}: {plan.total} kernels. A plan is not a timing: `onnxq bench` measures speed.",
        f"  kernels of convolutions and products: {by_type(plan.matrix) or 'none'}",
        *(printable(f"  {len(some)} layer(s) {where}: {_some(some)}") for where, some in names.items()),
    ]
    if plan.attention or plan.unfused_attention:
        lines.append(f"  fused attention: {by_type(plan.attention) or 'none'}; unfused: {len(plan.unfused_attention)}")
    return lines


def _formats_of(result: Summary | PlanResult) -> list[str]:
    return list(dict.fromkeys([result.format, *(layer.format for layer in result.layers if layer.format)]))


def _counts_by_format(result: Comparison | CheckResult) -> str:
    (name, count), *others = (result.layer_formats or {"int8": 0}).items()
    rest = "".join(f", {count} {name.upper()}" for name, count in others)
    return f"{count} of {result.weighted_layers} weighted layers are {name.upper()}{rest}"


def _layer_counts(layers: Sequence[LayerSummary], layer_format: str) -> str:
    counts = []
    for weighted, kind in ((True, "weighted layers"), (False, "other layers")):
        if chosen := [layer.format == layer_format for layer in layers if layer.weighted == weighted]:
            counts.append(f"{sum(chosen)} of {len(chosen)} {kind}")
    return ", ".join(counts) or "no layers"


def _warning_lines(warnings: Iterable[str]) -> list[str]:
    return [printable(f"WARNING: {warning}") for warning in warnings]


def _finding_line(finding: Finding) -> str:
    where = "" if finding.node is None else f" node {finding.node!r}:"
    return printable(f"{finding.severity} [{finding.rule}]{where} {finding.message}. {finding.fix}")


def _some(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(shortened, names[:most])) + rest
