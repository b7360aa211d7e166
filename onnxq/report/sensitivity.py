"""The terminal text of `sensitivity`."""

from collections.abc import Callable

from onnxq.errors import printable, shortened
from onnxq.report.comparison import verdict_lines
from onnxq.report.lines import LONGEST_LAYER_NAME, table, warning_lines
from onnxq.report.wording import decibels, percent, samples_text
from onnxq.results.printed import text_of
from onnxq.results.sensitivity import LayerSensitivity, Sensitivity
from onnxq.targets.formats import spelled

_LEGEND = (
    "output dB: the SQNR of the model's outputs, where lower is worse. own dB: that of the layer's own output.",
    "weight dB, input dB: own dB with only the weight, or only the input, quantized.",
    "clipped: the share of its input's values that are out of range. compute: its share of the multiply-adds.",
)


@text_of.register(Sensitivity)
def sensitivity_text(result: Sensitivity) -> str:
    """What `sensitivity` prints."""
    formats = spelled(result.shares)
    samples = samples_text(result.samples, result.judged_on)
    lines = [f"One layer in {formats} at a time, most harmful first, on {samples}.", ""]
    lines += [_ranking_table(result), "", *_LEGEND]
    if any(len(layer.members) > 1 for layer in result.layers):
        lines.append("(+N): quantized together with N more layers that share its quantizer.")

    together = result.together
    share = sum(result.shares.values())
    figures = f"SQNR {decibels(together.sqnr_db)} dB, with {share:.1f}% of multiply-adds in {formats}"
    lines += ["", f"With all of these layers quantized: {figures}."]
    lines += [printable(note) for note in together.notes]
    lines += verdict_lines(together, result.judged_on)
    lines += warning_lines(result.warnings)
    return "\n".join(lines)


def _ranking_table(result: Sensitivity) -> str:
    columns: dict[str, Callable[[LayerSensitivity], str]] = {}
    columns["layer"] = _name_cell
    columns["op"] = lambda layer: layer.op
    if result.rank_by == "score":
        columns["score"] = lambda layer: percent(layer.score)
    if result.together.metric is not None:
        columns["metric"] = lambda layer: f"{layer.metric:.6g}"
    columns["output dB"] = lambda layer: decibels(layer.sqnr_db)
    if result.rank_by == "agreement":
        columns["agreement"] = lambda layer: percent(layer.agreement)
    if result.together.accuracy is not None:
        columns["top-1"] = lambda layer: percent(layer.accuracy)
    columns["own dB"] = lambda layer: decibels(layer.own_sqnr_db)
    columns["weight dB"] = lambda layer: decibels(layer.weight_sqnr_db)
    columns["input dB"] = lambda layer: decibels(layer.activation_sqnr_db)
    columns["clipped"] = lambda layer: percent(layer.clipped_percent, decimals=4)
    columns["compute"] = lambda layer: percent(layer.multiply_add_percent)

    rows = [[cell_of(layer) for cell_of in columns.values()] for layer in result.layers]
    return table(list(columns), rows, left=2)


def _name_cell(layer: LayerSensitivity) -> str:
    name = shortened(layer.name, LONGEST_LAYER_NAME)
    others = len(layer.members) - 1
    return f"{name} (+{others})" if others > 0 else name
