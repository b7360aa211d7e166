"""How fast a quantized model runs beside its baseline, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from onnxq.results.comparison import as_document
from onnxq.results.printed import Printed


@dataclass(frozen=True)
class EngineOutput:
    """One output's SQNR against FP32, in dB."""

    name: str
    sqnr_db: float
    """Of the quantized engine."""
    baseline_sqnr_db: float
    """Of the FP16 engine."""
    simulated_sqnr_db: float
    """Of the quantized file in onnxruntime, where onnxq's other figures come from."""


@dataclass(frozen=True)
class Speed(Printed):
    """Two models, timed in turns on this machine."""

    runtime: str
    device: str
    """The onnxruntime provider, or TensorRT's version."""
    baseline: str
    """"fp32" or "fp16"."""
    baseline_ms: float
    """For one run: the median of the turns, as is `quantized_ms`."""
    quantized_ms: float
    speedup: float
    speedup_low: float
    """With `speedup_high`, the 95% interval."""
    speedup_high: float
    turns: int
    batch_size: int
    outputs: list[EngineOutput] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def is_slower(self) -> bool:
        """Whether it is slower by more than chance explains."""
        return self.speedup_high < 1

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        return as_document(self) | {"passed": self.passed}
