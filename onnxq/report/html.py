"""Results as one HTML file that needs no network."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from onnxq.report import wording
from onnxq.report.charts import Chart, histogram_path, line_chart
from onnxq.report.terminal import summary_notes
from onnxq.report.wording import agreement_of, decibels, float_layers, percent
from onnxq.results.comparison import Comparison, LayerError
from onnxq.results.details import MOST_RANKED_UNASKED, ReportDetails
from onnxq.results.sensitivity import Sensitivity
from onnxq.results.summary import Summary
from onnxq.targets.formats import spelled


def quantization_page(name: str, summary: Summary, details: ReportDetails) -> str:
    """The report of `quantize`."""
    weighted = [layer.format is not None for layer in summary.layers if layer.weighted]
    notes = [f"Calibrated on {summary.calibration_samples} samples"] if summary.calibration_samples else []
    title, counts = f"{name}, quantized for {summary.target}", (sum(weighted), len(weighted))
    extras: dict[str, Any] = {"origin": summary.judged_on, "share": _total(summary.shares)}
    extras["formats"] = spelled([summary.format, *(layer.format for layer in summary.layers if layer.format)])
    extras |= {
        "summary": summary,
        "notes": notes + summary_notes(summary),
        "float_layers": float_layers(summary.layers),
    }
    return _page(title, summary.comparison, details, layer_counts=counts, **extras)


def comparison_page(fp32_name: str, quantized_name: str, comparison: Comparison, details: ReportDetails) -> str:
    """The report of `compare`."""
    title, formats = f"{quantized_name} against {fp32_name}", comparison.layer_formats
    counts = sum(formats.values()), comparison.weighted_layers
    return _page(title, comparison, details, layer_counts=counts, formats=spelled(formats))


def sensitivity_page(name: str, result: Sensitivity, details: ReportDetails) -> str:
    """The report of `sensitivity`."""
    remark = next((f"{x.name} hurts most: alone it leaves {decibels(x.sqnr_db)} dB." for x in result.layers), None)
    extras = {
        "origin": result.judged_on,
        "share": _total(result.shares),
        "formats": spelled(result.shares),
        "remark": remark,
    }
    return _page(f"Sensitivity of {name}", result.together, details, **extras)


def _page(title: str, comparison: Comparison | None, details: ReportDetails, **extras: Any) -> str:
    environment = Environment(loader=PackageLoader("onnxq.report"), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"decibels": decibels, "percent": percent, "histogram_path": histogram_path}
    environment.filters |= {"largest": np.max, "size": np.size}
    absent = dict.fromkeys(("summary", "origin", "remark", "share", "layer_counts", "notes", "float_layers"))
    extras |= {"depth": _depth_chart(details.depth), "curve": _curve_chart(details, extras["formats"])}
    extras["has_agreement"] = comparison and any(agreement_of(x, comparison) is not None for x in comparison.outputs)
    environment.globals |= {"most_ranked": MOST_RANKED_UNASKED, "version": version("onnxq"), "words": wording}
    template = environment.get_template("page.html")
    return template.render(absent | extras, title=title, comparison=comparison, details=details)


def _total(shares: Mapping[str, float]) -> float | None:
    return sum(shares.values()) if shares else None


def _depth_chart(layers: Sequence[LayerError]) -> Chart | None:
    """The SQNR after each layer. Those that are still exact are left out, as they would flatten the rest."""
    inexact = [(depth, x) for depth, x in enumerate(layers, 1) if not x.is_exact]
    points = [(depth, x.sqnr_db, f"{x.name} ({x.op}): {decibels(x.sqnr_db)} dB") for depth, x in inexact]
    return line_chart("layer, from input to output", "SQNR, dB", points)


def _curve_chart(details: ReportDetails, formats: str) -> Chart | None:
    points = [
        (
            x.quantized_share,
            x.comparison.sqnr_db,
            f"{x.reverted} in float: {decibels(x.comparison.sqnr_db)} dB{' (this model)' * x.is_result}",
        )
        for x in details.curve
    ]
    return line_chart(f"multiply-adds in {formats}, %", "SQNR, dB", points) if len(points) > 1 else None
