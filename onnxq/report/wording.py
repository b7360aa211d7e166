"""Figures and phrases that the terminal and the HTML report share."""

import math
from collections.abc import Sequence

from onnxq.results.summary import LayerSummary

JUDGED_ON = {
    "evaluation": "evaluation samples",
    "set aside": "samples set aside from calibration",
    "calibration": "samples that also calibrated, so it may flatter",
}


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
