"""The terminal text of `bench`."""

from collections.abc import Sequence

from onnxq.errors import shortened
from onnxq.report.lines import failure_lines, table, warning_lines
from onnxq.report.wording import decibels, speed_line
from onnxq.results.printed import text_of
from onnxq.results.speed import EngineOutput, Speed


@text_of.register(Speed)
def speed_text(result: Speed) -> str:
    """What `bench` prints."""
    lines = [speed_line(result), f"The models ran in turn, and each time is the median of {result.turns} turns."]
    if result.outputs:
        lines += ["", _output_table(result.outputs)]
    if result.is_slower:
        lines += warning_lines([f"the quantized model is slower than {result.baseline.upper()} here"])
    lines += warning_lines(result.warnings)
    lines += failure_lines(result.failures)
    return "\n".join(lines)


def _output_table(outputs: Sequence[EngineOutput]) -> str:
    headers = ["SQNR against FP32, dB", "quantized engine", "FP16 engine", "quantized, in onnxruntime"]
    rows = [
        [
            shortened(output.name),
            decibels(output.sqnr_db),
            decibels(output.baseline_sqnr_db),
            decibels(output.simulated_sqnr_db),
        ]
        for output in outputs
    ]
    return table(headers, rows, left=1)
