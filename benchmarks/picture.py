"""The peers' table as a bar chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from benchmarks.lab import BEST, DEFAULT, PEERS, Outcome

Outcomes = Mapping[str, Mapping[str, Outcome]]
_COLOURS = {
    "onnxruntime": "#c9ced6",
    "Model Optimizer": "#6f7a89",
    "NNCF": "#e0b066",
    DEFAULT: "#1467c8",
    BEST: "#0a2f63",
}
_LEGEND = {"NNCF": "NNCF (outside TensorRT's rules)"}
_CAPTION = "Each peer has the best of its settings that were tried. In brackets: weighted layers in INT8, and in all."
_GAP = 0.9  # between models, in bars


def draw(outcomes: Outcomes, path: Path) -> None:
    """`outcomes` has, for each model and then each tool, the scorer's figures or a word on why there are none.

    The models that have a bar for --refine best get the lower row, and those scored by KL a panel at its end.
    """
    by_kl = {name: tools for name, tools in outcomes.items() if "kl" in tools[DEFAULT]}
    upper = {name: tools for name, tools in outcomes.items() if name not in by_kl and BEST not in tools}
    lower = {name: tools for name, tools in outcomes.items() if name not in by_kl and BEST in tools}
    rows = [[panel for panel in row if panel] for row in ([upper], [lower, by_kl])]
    rows = [row for row in rows if row]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "onnxq", "font.size": 10}
    figure = plt.figure(figsize=(11, 0.6 + 3.1 * len(rows)), layout="constrained")
    for strip, panels in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        widths = [sum(len(tools) + _GAP for tools in panel.values()) for panel in panels]
        cells = strip.subplots(1, len(panels), width_ratios=widths, squeeze=False)
        for axes, panel in zip(cells.flat, panels, strict=True):
            if panel is by_kl:
                _divergence_panel(axes, panel)
            else:
                _sqnr_panel(axes, panel)
    shown = [tool for tool in _COLOURS if any(tool in tools for tools in outcomes.values())]
    patches = [Patch(color=_COLOURS[tool], label=_LEGEND.get(tool, tool)) for tool in shown]
    spacing = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 1.2}
    figure.legend(handles=patches, loc="outside upper center", ncols=len(shown), frameon=False, **spacing)
    figure.supxlabel(_CAPTION, fontsize=10)
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)


def _sqnr_panel(axes: Axes, outcomes: Outcomes) -> None:
    highest = max(_values(outcomes, "sqnr"))
    axes.set(ylabel="output SQNR, dB (higher is better)", ylim=(0, 1.15 * max(highest, 1)))
    _bars(axes, outcomes, "sqnr")


def _divergence_panel(axes: Axes, outcomes: Outcomes) -> None:
    powers = np.log10(_values(outcomes, "kl"))
    low = np.floor(powers.min() - 0.1)
    axes.set(yscale="log", ylim=(10**low, 10 ** (low + 1.15 * (powers.max() - low))))
    axes.set_ylabel("KL, millinats (lower is better)", fontweight="bold")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.set_facecolor("#f6f3ea")
    _bars(axes, outcomes, "kl")


def _values(outcomes: Outcomes, key: str) -> list[float]:
    every = [outcome for tools in outcomes.values() for outcome in tools.values()]
    return [outcome[key] for outcome in every if not isinstance(outcome, str)]


def _bars(axes: Axes, outcomes: Outcomes, key: str) -> None:
    floor = axes.get_ylim()[0]
    start = 0.0
    ticks = {}
    for name, tools in outcomes.items():
        for index, (tool, outcome) in enumerate(tools.items()):
            if isinstance(outcome, str):
                top = floor
                text = outcome
                style = {"rotation": 90}
            else:
                top = max(outcome[key], floor)
                decimals = 0 if outcome[key] >= 100 else 1
                text = f"{outcome[key]:.{decimals}f}\n({outcome['int8']})"
                style = {} if tool in PEERS else {"fontweight": "bold"}
            bar = axes.bar(start + index, top - floor, 0.92, bottom=floor, color=_COLOURS[tool])
            axes.bar_label(bar, [text], padding=2, fontsize=8.5, **style)
        ticks[start + (len(tools) - 1) / 2] = f"{name} ({tools[DEFAULT]['layers']})"
        start += len(tools) + _GAP
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlim(-0.7, start - _GAP - 0.3)
    axes.spines[["top", "right"]].set_visible(False)
