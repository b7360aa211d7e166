"""Results as one HTML file that needs no network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from onnxq.report import wording
from onnxq.report.charts import Chart, Point, histogram_path, line_chart
from onnxq.report.summary import summary_notes
from onnxq.report.wording import agreement_of, decibels, float_layers, formats_of, percent
from onnxq.results.comparison import Comparison, LayerError
from onnxq.results.details import MOST_RANKED_UNASKED, CurvePoint, ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import Summary
from onnxq.targets.formats import spelled


@dataclass(frozen=True)
class _Page:
    """What `templates/page.html` shows. It leaves out whatever is None or empty."""

    title: str
    comparison: Comparison | None
    details: ReportDetails
    formats: str
    """Their names, as in "INT8 or INT4"."""
    judged_on: str | None = None
    share: float | None = None
    """The percentage of multiply-adds that are quantized."""
    layer_counts: tuple[int, int] | None = None
    """The weighted layers that are quantized, and all of them."""
    remark: str = ""
    """A sentence to follow the next step."""
    summary: Summary | None = None
    notes: list[str] = field(default_factory=list)
    float_layers: dict[str, list[str]] = field(default_factory=dict)


def quantization_page(name: str, summary: Summary, details: ReportDetails) -> str:
    """The report of `quantize`."""
    weighted = [layer for layer in summary.layers if layer.weighted]
    quantized = sum(layer.format is not None for layer in weighted)
    notes = []
    if summary.calibration_samples:
        notes.append(f"Calibrated on {summary.calibration_samples} samples")
    notes += summary_notes(summary)
    page = _Page(
        title=f"{name}, quantized for {summary.target}",
        comparison=summary.comparison,
        details=details,
        formats=spelled(formats_of(summary)),
        judged_on=summary.judged_on,
        share=_total(summary.shares),
        layer_counts=(quantized, len(weighted)),
        summary=summary,
        notes=notes,
        float_layers=float_layers(summary.layers),
    )
    return _rendered(page)


def comparison_page(fp32_name: str, quantized_name: str, comparison: Comparison, details: ReportDetails) -> str:
    """The report of `compare`."""
    quantized = sum(comparison.layer_formats.values())
    page = _Page(
        title=f"{quantized_name} against {fp32_name}",
        comparison=comparison,
        details=details,
        formats=spelled(comparison.layer_formats),
        layer_counts=(quantized, comparison.weighted_layers),
    )
    return _rendered(page)


def sensitivity_page(name: str, result: Sensitivity, details: ReportDetails) -> str:
    """The report of `sensitivity`."""
    remark = ""
    if result.layers:
        worst = result.layers[0]
        remark = f"{worst.name} hurts most: with only it quantized, the SQNR is {decibels(worst.sqnr_db)} dB."
    page = _Page(
        title=f"Sensitivity of {name}",
        comparison=result.together,
        details=details,
        formats=spelled(result.shares),
        judged_on=result.judged_on,
        share=_total(result.shares),
        remark=remark,
    )
    return _rendered(page)


def _rendered(page: _Page) -> str:
    template = _environment().get_template("page.html")
    return template.render(
        vars(page),
        depth=_depth_chart(page.details.depth),
        curve=_curve_chart(page.details.curve, page.formats),
        has_agreement=_has_agreement(page.comparison),
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("onnxq.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "decibels": decibels,
        "percent": percent,
        "histogram_path": histogram_path,
        "largest": np.max,
        "size": np.size,
    }
    environment.globals |= {"most_ranked": MOST_RANKED_UNASKED, "version": version("onnxq"), "words": wording}
    return environment


def _total(shares: Mapping[str, float]) -> float | None:
    return sum(shares.values()) if shares else None


def _has_agreement(comparison: Comparison | None) -> bool:
    if comparison is None:
        return False
    return any(agreement_of(output, comparison) is not None for output in comparison.outputs)


def _depth_chart(layers: Sequence[LayerError]) -> Chart | None:
    """The SQNR after each layer. Those that are still exact are left out, as they would flatten the rest."""
    points = []
    for depth, layer in enumerate(layers, 1):
        if not layer.is_exact:
            label = f"{layer.name} ({layer.op}): {decibels(layer.sqnr_db)} dB"
            points.append(Point(depth, layer.sqnr_db, label))
    return line_chart("layer, from input to output", "SQNR, dB", points)


def _curve_chart(curve: Sequence[CurvePoint], formats: str) -> Chart | None:
    """The SQNR against the share of the compute that is quantized."""
    if len(curve) < 2:
        return None
    points = []
    for entry in curve:
        sqnr_db = entry.comparison.sqnr_db
        label = f"{entry.reverted} in float: {decibels(sqnr_db)} dB"
        if entry.is_result:
            label += " (this model)"
        points.append(Point(entry.quantized_share, sqnr_db, label, stands_out=entry.is_result))
    return line_chart(f"multiply-adds in {formats}, %", "SQNR, dB", points)
