"""Tables and lines that the terminal text of several results has."""

from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from onnxq.errors import printable, shortened
from onnxq.results.comparison import Comparison
from onnxq.results.findings import CheckResult, Finding
from onnxq.results.summary import LayerSummary

MOST_NAMES = 3
LONGEST_LAYER_NAME = 80


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], left: int) -> str:
    """A text table whose first `left` columns hold names, and the rest numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    alignment = None  # tabulate takes none for a table with no rows
    if cells:
        alignment = ["left" if column < left else "right" for column in range(len(headers))]
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment)


def first_names(names: Sequence[str], most: int = MOST_NAMES) -> str:
    """The first few names, and how many more there are."""
    text = ", ".join(shortened(name) for name in names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def warning_lines(warnings: Iterable[str]) -> list[str]:
    """A line for each warning."""
    return [printable(f"WARNING: {warning}") for warning in warnings]


def failure_lines(failures: Iterable[str]) -> list[str]:
    """A line for each gate that was not passed."""
    return [printable(f"FAILED: {failure}") for failure in failures]


def finding_line(finding: Finding) -> str:
    """A breach of a target's rules, with its fix."""
    where = "" if finding.node is None else f" node {finding.node!r}:"
    return printable(f"{finding.severity} [{finding.rule}]{where} {finding.message}. {finding.fix}")


def layer_counts(layers: Sequence[LayerSummary], layer_format: str) -> str:
    """How many layers run in one format, as in "36 of 36 weighted layers, 0 of 12 other layers"."""
    by_kind = {
        "weighted": [layer for layer in layers if layer.weighted],
        "other": [layer for layer in layers if not layer.weighted],
    }
    counts = []
    for kind, members in by_kind.items():
        if members:
            in_format = sum(layer.format == layer_format for layer in members)
            counts.append(f"{in_format} of {len(members)} {kind} layers")
    return ", ".join(counts) or "no layers"


def counts_by_format(result: Comparison | CheckResult) -> str:
    """How many weighted layers a file has in each format, as in "30 of 36 weighted layers are INT8, 4 FP8"."""
    counts = result.layer_formats or {"int8": 0}
    first, *others = counts
    text = f"{counts[first]} of {result.weighted_layers} weighted layers are {first.upper()}"
    for name in others:
        text += f", {counts[name]} {name.upper()}"
    return text
