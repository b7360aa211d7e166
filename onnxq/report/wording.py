"""Figures and phrases that the terminal and the HTML report share."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tqdm import tqdm

from onnxq.errors import shortened
from onnxq.results.comparison import Comparison, OutputError, TaskScore
from onnxq.results.speed import Speed
from onnxq.results.summary import LayerSummary, PlanResult, Summary

_SAMPLES_BY_ORIGIN = {
    "evaluation": "evaluation samples",
    "set aside": "samples set aside from calibration",
    "calibration": "samples that also calibrated, so this may be optimistic",
}
_MOST_SHAPE_WARNINGS = 6
_LONGEST_TEXT = 100
SLOWER_WARNING = "the quantized model is slower than FP32 on this machine. --tune leaves the slower layers in float"
SQNR_LEGEND = (
    "SQNR is signal over noise: 20 dB is an error of 10% of the output's spread, and 40 dB of 1%. "
    '"at least" is a 95% lower bound for unseen samples.'
)


class NamedError(NamedTuple):
    """A tensor's error, with the name to show for it."""

    name: str
    error: OutputError


def decibels(value: float | None) -> str:
    """A figure in dB, without its unit."""
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "-inf"
    return f"{value:.1f}"


def percent(value: float | None, decimals: int = 2) -> str:
    """A percentage, with its % sign."""
    return "-" if value is None else f"{value:.{decimals}f}%"


def samples_text(count: int, origin: str | None) -> str:
    """A number of samples and where they are from, as in "16 evaluation samples"."""
    samples = _SAMPLES_BY_ORIGIN.get(origin or "", "samples")
    return f"{count} {samples}"


def formats_of(result: Summary | PlanResult) -> list[str]:
    """The recipe's format, and then any others that some layers run in."""
    formats = [result.format]
    for layer in result.layers:
        if layer.format and layer.format not in formats:
            formats.append(layer.format)
    return formats


def float_layers(layers: Sequence[LayerSummary]) -> dict[str, list[str]]:
    """The names of the layers that stay float, by the reason."""
    by_reason: dict[str, list[str]] = {}
    for layer in layers:
        if layer.float_reason is not None:
            by_reason.setdefault(layer.float_reason, []).append(layer.name)
    return by_reason


def left_over_note(count: int) -> str:
    """The remark on samples that did not fill a fixed batch, if there were any."""
    return f" ({count} more were NOT USED: they do not fill the model's fixed batch)" if count else ""


def score_details(task: TaskScore, judged_on: str | None) -> str:
    """A score's interval, its samples, and the task's other figures."""
    samples = samples_text(task.samples, task.origin or judged_on)
    interval = f"very likely {task.low:.1f} to {task.high:.1f}%, from {samples}"
    return f"{task.remark}; {interval}" if task.remark else interval


def differing_texts(task: TaskScore) -> list[str]:
    """A line for each of two texts that differ, from a little before their first difference."""
    if not task.differing:
        return []
    alike = sum(1 for _ in takewhile(bool, map(str.__eq__, *task.differing)))
    start = max(alike - _LONGEST_TEXT // 2, 0)
    excerpts = [text[start : start + _LONGEST_TEXT] for text in task.differing]
    return [f"{label} {text!r}" for label, text in zip(("FP32:     ", "quantized:"), excerpts, strict=True)]


def speed_line(speed: Speed) -> str:
    """A speed-up with its interval, its times, and where they were measured."""
    baseline = speed.baseline.upper()
    device = speed.device.replace("ExecutionProvider", " provider")
    interval = f"very likely {speed.speedup_low:.2f} to {speed.speedup_high:.2f}"
    times = f"{speed.quantized_ms:.4g} ms a run, against {speed.baseline_ms:.4g} ms"
    where = f"{device}, batch {speed.batch_size}"
    return f"Speed: {speed.speedup:.2f}x as fast as {baseline}, {interval}. {times} ({where})"


def size_text(count: int) -> str:
    """A number of bytes, with its unit."""
    return tqdm.format_sizeof(count, "B")


def raw_note(result: Comparison) -> str:
    """Why the outputs have no task score."""
    return f"Task: raw. The outputs are judged as plain numbers, because {result.raw_because}."


def padding_note(result: Comparison) -> str:
    """Which positions count in no figure."""
    return f"Padding, where {shortened(result.output_mask or '')} is 0, is left out."


def input_ranges(result: Comparison) -> list[str]:
    """Each input with its least and greatest value."""
    return [f"{shortened(name)} from {least:.5g} to {most:.5g}" for name, (least, most) in result.input_ranges.items()]


def counted_errors(result: Comparison) -> list[NamedError]:
    """The errors that the verdict goes by: those of the outputs that count, and of the inputs of discrete choices."""
    errors = [NamedError(shortened(output.name), output) for output in result.outputs if output.counts]
    for choice in result.choices:
        errors += [NamedError(f"{shortened(error.name)}, before {choice.op}", error) for error in choice.inputs]
    return errors


def comparison_warnings(result: Comparison) -> list[str]:
    """The warnings to show beside a verdict, without any that the verdict already gives as its reason."""
    warnings = [warning for warning in result.warnings if warning not in result.verdict_reason]
    return warnings + _shape_warnings(result)


def _shape_warnings(result: Comparison) -> list[str]:
    warnings = []
    for name, error in counted_errors(result):
        runs = error.shape_mismatches
        if runs:
            warnings.append(f"{name} had another shape than in FP32 in {runs} run(s), which count as wholly wrong")
    if len(warnings) <= _MOST_SHAPE_WARNINGS:
        return warnings
    others = len(warnings) - _MOST_SHAPE_WARNINGS
    return [*warnings[:_MOST_SHAPE_WARNINGS], f"{others} more output(s) had another shape too. --json lists all"]


def agreement_of(error: OutputError, result: Comparison) -> float | None:
    """An output's agreement, where it is about classes. The argmax of an embedding or of a box means nothing."""
    is_classifier = result.task is not None and result.task.name == "classify"
    has_labels = result.accuracy is not None
    if is_classifier or has_labels or not error.is_float:
        return error.agreement
    return None


def choice_notes(result: Comparison) -> list[str]:
    """A line for each kind of discrete choice, with the lowest agreement among those of that kind."""
    agreements_by_op: dict[str, list[float]] = {}
    for choice in result.choices:
        if choice.agreement is not None:
            agreements_by_op.setdefault(choice.op, []).append(choice.agreement)
    notes = []
    for op, agreements in agreements_by_op.items():
        subject = op if len(agreements) == 1 else f"{op}, worst of {len(agreements)}"
        notes.append(
            f"{subject}: {min(agreements):.1f}% of its choices are the same as FP32's. "
            "SQNR is measured at its inputs. Outputs after it are measured as if it had chosen as FP32 did."
        )
    return notes
