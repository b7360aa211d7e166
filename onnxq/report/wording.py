"""Figures and phrases that the terminal and the HTML report share."""

import math
from collections.abc import Sequence

from tqdm import tqdm

from onnxq.errors import shortened
from onnxq.results.comparison import Comparison, OutputError, TaskScore
from onnxq.results.speed import Speed
from onnxq.results.summary import LayerSummary, Summary

JUDGED_ON = {
    "evaluation": "evaluation samples",
    "set aside": "samples set aside from calibration",
    "calibration": "samples that also calibrated, so it may flatter",
}
SLOWER_WARNING = "the quantized model is slower than FP32 on this machine. --tune leaves in float what is slower"
SQNR_LEGEND = (
    "SQNR: 20 dB is an error of 10% of the output's spread, 40 dB of 1%. "
    'Unseen samples exceed "at least" 19 times in 20.'
)


def decibels(value: float | None) -> str:
    """A figure in dB, without its unit."""
    return "-" if value is None else f"{value:.1f}" if math.isfinite(value) else "-inf"


def percent(value: float | None) -> str:
    """A percentage, with its sign."""
    return "-" if value is None else f"{value:.2f}%"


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
    origin = JUDGED_ON.get(task.origin or judged_on or "", "samples")
    interval = f"very likely {task.low:.1f} to {task.high:.1f}%, from {task.samples} {origin}"
    return f"{task.remark}; {interval}" if task.remark else interval


def speed_line(speed: Speed) -> str:
    """A speed-up with its interval, its times, and where they were measured."""
    baseline, device = speed.baseline.upper(), speed.device.replace("ExecutionProvider", " provider")
    return (
        f"Speed: {speed.speedup:.2f}x {baseline}'s, very likely {speed.speedup_low:.2f} to {speed.speedup_high:.2f}. "
        f"{speed.quantized_ms:.4g} ms, from {speed.baseline_ms:.4g} ms ({device}, batch {speed.batch_size})"
    )


def speed_lines(summary: Summary) -> list[str]:
    """The measured speed-up and the files' sizes, with a warning if the model is slower."""
    if summary.speed is None:
        return []
    lines = [speed_line(summary.speed), f"Size: {size_text(summary.size)}, from {size_text(summary.source_size)}"]
    return [*lines, f"WARNING: {SLOWER_WARNING}"] if summary.speed.is_slower else lines


def size_text(count: int) -> str:
    """A number of bytes, with its unit."""
    return tqdm.format_sizeof(count, "B")


def raw_note(result: Comparison) -> str:
    """Why there is no task's score."""
    return f"Task: raw. The outputs are judged as plain numbers, as {result.raw_because}."


def padding_note(result: Comparison) -> str:
    """Which positions count in no figure."""
    return f"Padding, where {shortened(result.output_mask or '')} is 0, is left out."


def input_ranges(result: Comparison) -> list[str]:
    """Each input with its least and greatest value."""
    return [f"{shortened(name)} from {least:.5g} to {most:.5g}" for name, (least, most) in result.input_ranges.items()]


def agreement_of(error: OutputError, result: Comparison) -> float | None:
    """An output's agreement, where it is about classes. The argmax of an embedding or of a box means nothing."""
    has_classes = result.accuracy is not None or (result.task is not None and result.task.name == "classify")
    return error.agreement if has_classes or not error.is_float else None


def choice_notes(result: Comparison) -> list[str]:
    """A line for each kind of discrete choice, with the lowest agreement among those of that kind."""
    by_op: dict[str, list[float]] = {}
    for choice in result.choices:
        if choice.agreement is not None:
            by_op.setdefault(choice.op, []).append(choice.agreement)
    return [
        f"{op}{f', worst of {len(shares)}' if shares[1:] else ''}: {min(shares):.1f}% of its choices are FP32's. "
        "SQNR is taken before it, and with FP32's choices after it."
        for op, shares in by_op.items()
    ]
