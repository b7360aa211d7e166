"""What an HTML report shows beyond the summary."""

from dataclasses import dataclass, field

from onnxq.results.comparison import Comparison, LayerError
from onnxq.results.sensitivity import Sensitivity
from onnxq.storage.table import TableRow

MOST_RANKED_UNASKED = 200
"""Ranking the layers of a larger model takes too long, so its report has a ranking only if a budget made one."""


@dataclass(frozen=True)
class Distribution:
    """The magnitudes in a tensor, in even bins from 0 to `reach`."""

    counts: list[int]
    reach: float
    largest: float
    threshold: float
    clipped_percent: float


@dataclass(frozen=True)
class CurvePoint:
    """The result with the `reverted` most harmful layers in float."""

    reverted: int
    quantized_share: float
    comparison: Comparison
    is_result: bool = False
    """Whether this is the model that was written."""


@dataclass(frozen=True)
class ReportDetails:
    """The data for a report's charts and tables."""

    rows: list[TableRow] = field(default_factory=list)
    distributions: dict[tuple[str, str], Distribution] = field(default_factory=dict)
    """By a row's name and its first consumer."""
    depth: list[LayerError] = field(default_factory=list)
    """The error after each layer, from the inputs to the outputs."""
    ranking: Sensitivity | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    """The results with more and more of the most harmful layers in float."""
