"""How far one model's outputs are from another's."""

from dataclasses import asdict, dataclass, field
from typing import Any

from onnxq.files import finite_document
from onnxq.numerics.metrics import EXACT_DB


@dataclass(frozen=True)
class OutputError:
    """The error in one output, or in one part of it."""

    name: str
    sqnr_db: float
    cosine: float
    max_abs_error: float
    agreement: float | None
    """In percent."""
    parts: list["OutputError"] = field(default_factory=list)
    is_float: bool = True
    shape_mismatches: int = 0
    """Runs in which the two models gave different shapes."""


@dataclass(frozen=True)
class LayerError:
    """The error that has built up by one layer's output."""

    name: str
    op: str
    sqnr_db: float
    cosine: float
    max_abs_error: float

    @property
    def is_exact(self) -> bool:
        """Whether it differs by no more than float rounding."""
        return self.sqnr_db >= EXACT_DB / 2


@dataclass(frozen=True)
class Accuracy:
    """Top-1 accuracy of both models, in percent."""

    fp32: float
    quantized: float

    @property
    def drop(self) -> float:
        return round(self.fp32 - self.quantized, 9)


@dataclass(frozen=True)
class Comparison:
    """How far a model's outputs are from the FP32 model's."""

    samples: int
    outputs: list[OutputError]
    layers: list[LayerError] = field(default_factory=list)
    accuracy: Accuracy | None = None
    metric: float | None = None
    int8_layers: int = 0
    weighted_layers: int = 0
    left_over_samples: int = 0
    failures: list[str] = field(default_factory=list)
    """The gates that it does not pass."""

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def worst(self) -> OutputError:
        """The output or part with the lowest SQNR. Class indices and counts have none to speak of."""
        judged = [output for output in self.outputs if output.is_float] or self.outputs
        return min((one for output in judged for one in (output, *output.parts)), key=lambda one: one.sqnr_db)

    @property
    def sqnr_db(self) -> float:
        return self.worst.sqnr_db

    @property
    def agreement(self) -> float | None:
        every = (one.agreement for output in self.outputs for one in (output, *output.parts))
        return min((percent for percent in every if percent is not None), default=None)

    def to_json(self) -> dict[str, Any]:
        return finite_document(asdict(self) | {"passed": self.passed})
