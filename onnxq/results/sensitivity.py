"""The layers, ranked by the harm that quantizing each does."""

from dataclasses import dataclass, field
from typing import Any

from onnxq.results.comparison import Comparison, as_document
from onnxq.results.printed import Printed


@dataclass(frozen=True)
class LayerSensitivity:
    """The error that one layer causes when it alone is quantized."""

    name: str
    op: str
    members: list[str]
    """All the layers that share its quantizer, and so were quantized with it."""
    sqnr_db: float
    """At the model's outputs, as are `agreement`, `accuracy` and `metric`."""
    agreement: float | None
    accuracy: float | None
    metric: float | None
    own_sqnr_db: float | None
    """At the layer's own output."""
    weight_sqnr_db: float | None
    """The same with only its weight quantized."""
    activation_sqnr_db: float | None
    """The same with only its input quantized."""
    clipped_percent: float | None
    """Of its input's calibration values."""
    multiply_add_percent: float
    score: float | None = None
    """The task's score, when ranked by it."""


@dataclass(frozen=True)
class Sensitivity(Printed):
    """A model's layers, ranked by their harm."""

    layers: list[LayerSensitivity]
    """Most harmful first."""
    rank_by: str
    samples: int
    judged_on: str | None
    together: Comparison
    """The result with all of the layers quantized."""
    int8_share: float
    warnings: list[str] = field(default_factory=list)
    shares: dict[str, float] = field(default_factory=dict)
    """The percentage of multiply-adds in each format."""

    def to_json(self) -> dict[str, Any]:
        return as_document(self)
