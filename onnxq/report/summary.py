"""The terminal text of `quantize`."""

from collections.abc import Sequence
from itertools import groupby

from onnxq.errors import printable
from onnxq.report.comparison import error_lines, input_lines, sample_notes, verdict_lines
from onnxq.report.lines import MOST_NAMES, failure_lines, finding_line, first_names, layer_counts, warning_lines
from onnxq.report.wording import (
    SLOWER_WARNING,
    decibels,
    float_layers,
    formats_of,
    left_over_note,
    samples_text,
    size_text,
    speed_line,
)
from onnxq.results.comparison import Comparison
from onnxq.results.printed import text_of
from onnxq.results.summary import RESCUED, Drift, SavedFiles, Summary, Trial, total_multiply_adds

_MOST_RESCUED = 16
_MOST_FINDINGS = 3
_MOST_DRIFTS = 10


@text_of.register(Summary)
def summary_text(summary: Summary, saved: SavedFiles | None = None, *, verbose: bool = True) -> str:
    """What `quantize` prints: the score, the verdict, what is quantized, every warning, and the files.

    `verbose` only adds details. Whatever the user may have to act on belongs outside its branches.
    """
    comparison = summary.comparison
    lines = []
    if comparison is not None:
        if comparison.task is None:
            lines.append(_sqnr_line(comparison, summary.judged_on))
        lines += verdict_lines(comparison, summary.judged_on)
        lines.append("")

    lines += _share_lines(summary)
    lines += _part_lines(summary)
    lines += _speed_lines(summary)
    if verbose:
        lines += _float_lines(summary)
    lines += _sample_lines(summary, verbose=verbose)
    lines += summary_notes(summary, verbose=verbose)
    lines += [finding_line(finding) for finding in summary.findings[:_MOST_FINDINGS]]

    if not verbose:
        lines.append("--verbose adds the layers left in float, the refinement steps and each output's error.")
    elif comparison is not None:
        lines += ["", f"Error against FP32, on {samples_text(comparison.samples, summary.judged_on)}:"]
        lines += error_lines(comparison)

    if saved is not None:
        lines += ["", *_file_lines(saved)]
    if comparison is not None:
        lines += failure_lines(comparison.failures)
    return "\n".join(lines)


def summary_notes(summary: Summary, *, verbose: bool = True) -> list[str]:
    """The GPUs that the model needs, and the warnings. With `verbose`, also what was done to the model."""
    lines = list(summary.hardware)
    if verbose:
        lines += _change_lines(summary)
    return lines + _caution_lines(summary)


def _sqnr_line(comparison: Comparison, judged_on: str | None) -> str:
    samples = samples_text(comparison.samples, judged_on)
    lower_bound = decibels(comparison.sqnr_low_db)
    return f"SQNR: {decibels(comparison.sqnr_db)} dB on {samples}; very likely at least {lower_bound} dB on unseen ones"


def _share_lines(summary: Summary) -> list[str]:
    """A line for each format, with its layers and its share of the compute."""
    lines = []
    for name in formats_of(summary):
        line = f"{name.upper()}: {layer_counts(summary.layers, name)}"
        if total_multiply_adds(summary.layers):
            line += f", {summary.shares.get(name, 0):.1f}% of multiply-adds"
        lines.append(line)
    return lines


def _part_lines(summary: Summary) -> list[str]:
    """A line for the encoder and one for the decoder, which shows where the error is from."""
    lines = []
    for name, part in summary.parts.items():
        line = f"  {name}: {layer_counts(part.layers, part.format)}"
        if part.comparison is not None:
            line += f"; {decibels(part.comparison.sqnr_db)} dB on FP32's inputs"
        lines.append(printable(line))
    return lines


def _speed_lines(summary: Summary) -> list[str]:
    if summary.speed is None:
        return []
    lines = [speed_line(summary.speed), f"Size: {size_text(summary.size)}, from {size_text(summary.source_size)}"]
    if summary.speed.is_slower:
        lines += warning_lines([SLOWER_WARNING])
    return lines


def _float_lines(summary: Summary) -> list[str]:
    """A line for each reason why layers are not quantized."""
    label = "FP32" if summary.format == "fp16" else "Float"
    lines = []
    for reason, names in float_layers(summary.layers).items():
        most = _MOST_RESCUED if reason == RESCUED else MOST_NAMES
        lines.append(printable(f"{label}: {reason}: {first_names(names, most)}"))
    return lines


def _sample_lines(summary: Summary, *, verbose: bool) -> list[str]:
    lines = []
    if summary.calibration_samples:
        lines.append(f"Calibrated on {summary.calibration_samples} samples{left_over_note(summary.left_over_samples)}")
    if summary.comparison is not None:
        if verbose:
            lines += input_lines(summary.comparison)
        lines += sample_notes(summary.comparison)
    return lines


def _change_lines(summary: Summary) -> list[str]:
    """What was done to the model. None of it needs the user to act."""
    lines = []
    if summary.trials:
        lines.append(_trials_line(summary.trials))
    rewrites = summary.rewrites
    if any(rewrites.get(key) for key in ("folded", "added_mul", "added_add")):
        added = f"{rewrites['added_mul']} Mul and {rewrites['added_add']} Add nodes added"
        lines.append(f"Smoothing and centring: {rewrites['folded']} folded into weights, {added}")
    if rewrites.get("per_token_layers"):
        lines.append(f"Per-token scales: {rewrites['per_token_layers']} layer(s). --static-scales turns them off")
    if rewrites.get("rotations"):
        lines.append(_rotations_line(summary))
    if summary.too_coarse_for_fp16:
        lines.append(f"Kept in FP32, because FP16 was too inaccurate: {first_names(summary.too_coarse_for_fp16)}")
    if summary.int8_embeddings:
        lines.append(f"Embedding tables stored as INT8: {first_names(summary.int8_embeddings)}")
    return [printable(line) for line in lines]


def _trials_line(trials: Sequence[Trial]) -> str:
    """The SQNR before refinement, and then with each technique that it tried."""
    baseline, *techniques = trials
    entries = [f"{baseline.technique} {decibels(baseline.sqnr_db)}"]
    for (sqnr_db, kept), together in groupby(techniques, lambda trial: (trial.sqnr_db, trial.kept)):
        entry = f"{' + '.join(trial.technique for trial in together)} {decibels(sqnr_db)}"
        entries.append(entry if kept else f"{entry} (dropped)")
    return f"Refined, in dB: {', '.join(entries)}"


def _rotations_line(summary: Summary) -> str:
    rewrites = summary.rewrites
    cost = f"about {rewrites['rotation_kernels']} kernels"
    total = total_multiply_adds(summary.layers)
    if total:
        share = 100 * rewrites["rotation_multiply_adds"] / total
        cost = f"{share:.1f}% more multiply-adds, in float, and {cost}"
    return f"Rotations: {rewrites['rotations']}, which add {cost}"


def _caution_lines(summary: Summary) -> list[str]:
    """What the user may have to act on."""
    lines = []
    if summary.uncounted:
        ops = ", ".join(f"{count} {op}" for op, count in summary.uncounted.items())
        lines.append(printable(f"Not counted in the share of multiply-adds: {ops}"))
    rescued = sum(layer.float_reason == RESCUED for layer in summary.layers)
    if rescued:
        lines.append(
            f"The result was poor, so the {rescued} layer(s) that do the most harm stay in float: "
            f"{summary.rescued_share:.1f}% of multiply-adds. --max-float sets the limit"
        )
    if summary.missing_shards:
        lines += warning_lines([f"the statistics lack the shards {first_names(summary.missing_shards)}"])
    if summary.drifts:
        lines += _drift_lines(summary.drifts)
    return lines + warning_lines(summary.warnings)


def _drift_lines(drifts: Sequence[Drift]) -> list[str]:
    """The weights that fit their frozen scales worst."""
    worst_first = sorted(drifts, key=lambda drift: (not drift.matters, -drift.clipped_percent, -drift.unused_percent))
    serious = sum(drift.matters for drift in drifts)
    shown = max(MOST_NAMES, min(serious, _MOST_DRIFTS))
    lines = [f"Weight drift from the frozen scales, worst of {len(drifts)} layers first:"]
    for drift in worst_first[:shown]:
        figures = f"{drift.clipped_percent:.3f}% clipped, {drift.unused_percent:.1f}% of the range unused"
        lines.append(printable(f"  {drift.layer}: {figures}"))
    if serious:
        warning = f"{serious} weight(s) have drifted from their scales. --refresh-weight-scales recomputes the scales"
        lines += warning_lines([warning])
    return lines


def _file_lines(saved: SavedFiles) -> list[str]:
    lines = [f"Wrote {saved.model}: {size_text(saved.size)}, from {size_text(saved.source_size)}"]
    lines += [f"Wrote {path}" for path in saved.others]
    lines += warning_lines(saved.warnings)
    lines += saved.usage
    return [printable(line) for line in lines]
