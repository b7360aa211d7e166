"""The terminal text of `plan`."""

from collections.abc import Sequence

from onnxq.report.lines import first_names, layer_counts, table, warning_lines
from onnxq.report.wording import formats_of
from onnxq.results.printed import text_of
from onnxq.results.summary import LayerSummary, PlanResult, QuantizerSummary


@text_of.register(PlanResult)
def plan_text(result: PlanResult) -> str:
    """What `plan` prints."""
    lines = [_layer_table(result.layers), ""]
    if result.quantizers:
        lines += [_quantizer_table(result.quantizers), ""]
    for name in formats_of(result):
        lines.append(f"{name.upper()} for {result.target}: {layer_counts(result.layers, name)}")
    lines += result.hardware
    lines += warning_lines(result.warnings)
    return "\n".join(lines)


def _layer_table(layers: Sequence[LayerSummary]) -> str:
    rows = []
    for layer in layers:
        runs_in = layer.format.upper() if layer.format else f"float: {layer.float_reason}"
        rows.append([layer.name, layer.op, runs_in])
    return table(["layer", "op", "runs in"], rows, left=3)


def _quantizer_table(quantizers: Sequence[QuantizerSummary]) -> str:
    rows = []
    for quantizer in quantizers:
        range_from = quantizer.method if quantizer.amax is None else f"amax {quantizer.amax:g}"
        consumers = first_names(quantizer.consumers)
        sharers = first_names(quantizer.shares_scale_with)
        rows.append([quantizer.tensor, range_from, str(quantizer.bits), consumers, sharers])
    return table(["quantized activation", "range", "bits", "read by", "shares its scale with"], rows, left=5)
