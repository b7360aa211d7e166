"""The terminal text of `compare`. The summary and `sensitivity` show parts of it too."""

from collections.abc import Sequence

from onnxq.errors import printable, shortened
from onnxq.report.lines import LONGEST_LAYER_NAME, counts_by_format, failure_lines, first_names, table, warning_lines
from onnxq.report.wording import (
    SQNR_LEGEND,
    NamedError,
    agreement_of,
    choice_notes,
    comparison_warnings,
    counted_errors,
    decibels,
    differing_texts,
    input_ranges,
    left_over_note,
    padding_note,
    percent,
    raw_note,
    score_details,
)
from onnxq.results.comparison import Comparison, LayerError
from onnxq.results.printed import text_of

_MOST_OUTPUTS = 6
_MOST_PARTS = 4  # of one output
_MOST_INPUTS = 4


@text_of.register(Comparison)
def comparison_text(result: Comparison, layers: bool = True) -> str:
    """What `compare` prints. With `layers`, it has the error after each layer, where that was measured."""
    lines = verdict_lines(result, judged_on=None)
    lines.append("")
    lines.append(f"{result.samples} samples{left_over_note(result.left_over_samples)}; {counts_by_format(result)}")
    if result.engine:
        lines.append(f"The quantized model ran on this machine's GPU, as an engine of {result.engine}.")
    lines += input_lines(result)
    lines += sample_notes(result)
    lines.append("")
    lines += error_lines(result)
    if layers and result.layers:
        lines += ["", _layer_table(result.layers)]
    lines += failure_lines(result.failures)
    return "\n".join(lines)


def verdict_lines(result: Comparison, judged_on: str | None) -> list[str]:
    """The scores, the verdict, the next step and the comparison's warnings."""
    lines = []
    task = result.task
    if task is not None:
        lines.append(f"Score ({task.name}): {task.score:.1f}% {task.measure}")
        lines.append(f"  {score_details(task, judged_on)}")
        lines += [f"  {line}" for line in differing_texts(task)]
    top1 = result.accuracy
    if top1 is not None:
        change = 0.0 - top1.drop  # negating would print no change as -0.00
        lines.append(f"Top-1: {top1.fp32:.2f}% in FP32, {top1.quantized:.2f}% quantized ({change:+.2f} points)")
    if result.metric is not None:
        lines.append(f"Your metric: {result.metric:.6g}")
    lines.append(f"Verdict: {result.verdict}. {result.verdict_reason}")
    lines.append(f"Next: {result.next_step}")
    if result.raw_because:
        lines.append(raw_note(result))
    return [printable(line) for line in lines] + warning_lines(comparison_warnings(result))


def input_lines(result: Comparison) -> list[str]:
    """A line with the range of each input, if they have any."""
    ranges = input_ranges(result)
    if not ranges:
        return []
    line = "Inputs: " + "; ".join(ranges[:_MOST_INPUTS])
    if len(ranges) > _MOST_INPUTS:
        line += f"; and {len(ranges) - _MOST_INPUTS} more"
    return [printable(line)]


def sample_notes(result: Comparison) -> list[str]:
    """How the samples were made, and what the figures leave out."""
    notes = list(result.notes)
    if result.output_mask:
        notes.append(padding_note(result))
    return [printable(note) for note in notes]


def error_lines(result: Comparison) -> list[str]:
    """A table of the worst outputs' errors, with its legend and notes."""
    counted = counted_errors(result)
    shown = _worst(counted, _MOST_OUTPUTS)
    notes = [SQNR_LEGEND]
    if len(shown) < len(counted):
        notes.append(f"These are the worst of {len(counted)} outputs. --json lists all.")
    uncounted = [output.name for output in result.outputs if not output.counts]
    if uncounted:
        notes.append(f"Not counted, because they are state or come from a discrete choice: {first_names(uncounted)}")
    notes += choice_notes(result)
    return [_output_table(shown, result), *map(printable, notes)]


def _output_table(outputs: Sequence[NamedError], result: Comparison) -> str:
    """A row for each output, followed by one for each of its worst parts."""
    listed = []
    for output in outputs:
        parts = [NamedError(f"- part {shortened(part.name)}", part) for part in output.error.parts]
        listed.append(output)
        listed += _worst(parts, _MOST_PARTS)

    has_agreement = any(agreement_of(output.error, result) is not None for output in outputs)
    headers = ["output", "SQNR dB", "at least", "cosine", "largest error"]
    if has_agreement:
        headers.append("agreement")
    rows = []
    for name, error in listed:
        row = [name, decibels(error.sqnr_db), decibels(error.sqnr_low_db)]
        row += [f"{error.cosine:.5f}", f"{error.max_abs_error:.4g}"]
        if has_agreement:
            row.append(percent(agreement_of(error, result)))
        rows.append(row)
    return table(headers, rows, left=1)


def _worst(errors: list[NamedError], most: int) -> list[NamedError]:
    """All of them in their own order if they are few enough, or else those with the lowest SQNR in any part."""
    if len(errors) <= most:
        return errors

    def lowest_sqnr(named: NamedError) -> float:
        return min(error.sqnr_db for error in named.error.with_parts)

    return sorted(errors, key=lowest_sqnr)[:most]


def _layer_table(layers: Sequence[LayerError]) -> str:
    rows = []
    for layer in layers:
        name = shortened(layer.name, LONGEST_LAYER_NAME)
        rows.append([name, layer.op, decibels(layer.sqnr_db), f"{layer.cosine:.5f}", f"{layer.max_abs_error:.4g}"])
    return table(["layer", "op", "SQNR dB", "cosine", "largest error"], rows, left=2)
