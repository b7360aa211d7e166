"""What a quantization did, as plain data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnxq.results.comparison import Comparison, as_document
from onnxq.results.findings import Finding
from onnxq.results.printed import Printed
from onnxq.results.speed import Speed
from onnxq.storage.metadata import ShapeRanges

# Values of `LayerSummary.float_reason`, for layers that a search left in float.
REVERTED = "left in float to meet a budget"
SLOWER = "measured slower when quantized (--tune)"
RESCUED = "does the most harm for the least compute (--max-float)"

FAR_DB = 15.0
"""Below this, the error is a sixth of the signal or more, and tasks commonly suffer."""
# A weight has drifted from its scales if more of its values are clipped, or more of its range is unused.
_MOST_CLIPPED_PERCENT = 0.1
_MOST_CLIPPED_PERCENT_IN_BLOCKS = 5  # the scales of blocks clip 1 to 3% by design
_MOST_UNUSED_PERCENT = 50  # one bit lost


@dataclass(frozen=True)
class LayerSummary:
    """One layer, and why it stays float if it does."""

    name: str
    op: str
    weighted: bool
    int8: bool
    float_reason: str | None
    multiply_adds: float | None = None
    """In one run, where the model was run."""
    format: str | None = None
    """What it runs in, or None where it has a `float_reason`."""


@dataclass(frozen=True)
class QuantizerSummary:
    """One activation's Q/DQ pair, and how its range will be chosen."""

    tensor: str
    consumers: list[str]
    shares_scale_with: list[str]
    method: str
    bits: int
    amax: float | None


@dataclass(frozen=True)
class Trial:
    """A refinement technique, tried on top of those kept before it. Those tried together have one figure."""

    technique: str
    sqnr_db: float
    kept: bool


@dataclass(frozen=True)
class Drift:
    """How well a layer's weight still fits its frozen scales."""

    layer: str
    clipped_percent: float
    unused_percent: float
    in_blocks: bool = False

    @property
    def matters(self) -> bool:
        """Whether it is worth a warning."""
        most_clipped = _MOST_CLIPPED_PERCENT_IN_BLOCKS if self.in_blocks else _MOST_CLIPPED_PERCENT
        return self.clipped_percent > most_clipped or self.unused_percent > _MOST_UNUSED_PERCENT


@dataclass(frozen=True)
class PlanResult(Printed):
    """What `quantize` would do, as `plan` returns it."""

    target: str
    layers: list[LayerSummary]
    quantizers: list[QuantizerSummary]
    warnings: list[str] = field(default_factory=list)
    format: str = "int8"
    hardware: list[str] = field(default_factory=list)
    """The GPUs that its formats need, as sentences."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Summary(Printed):
    """What `quantize` did, and how close the result is to FP32."""

    target: str
    opset: int
    layers: list[LayerSummary]
    calibration_samples: int
    left_over_samples: int
    """The samples at the end of the data that do not fill the model's fixed batch."""
    judged_on: str | None
    """Which samples `comparison` is on: "evaluation", "set aside" or "calibration"."""
    comparison: Comparison | None
    dynamic_shapes: ShapeRanges
    findings: list[Finding] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    rewrites: dict[str, int] = field(default_factory=dict)
    drifts: list[Drift] = field(default_factory=list)
    missing_shards: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    int8_embeddings: list[str] = field(default_factory=list)
    """The lookups whose table is stored as INT8."""
    uncounted: dict[str, int] = field(default_factory=dict)
    """By op, the number of nodes whose multiply-adds are unknown, and so are left out of the shares."""
    cut_texts: int = 0
    """The number of texts that were truncated, as they were longer than the model or --max-tokens allows."""
    state: dict[str, str] = field(default_factory=dict)
    """The inputs that onnxq fed from step to step, each with its output."""
    size: int = 0
    """In bytes and as one file, as is `source_size`."""
    source_size: int = 0
    speed: Speed | None = field(default=None, compare=False)
    """For the onnxruntime target, on this machine's CPU."""
    format: str = "int8"
    """The recipe's format. Its overrides may give some layers another."""
    hardware: list[str] = field(default_factory=list)
    """The GPUs that its formats need, as sentences."""
    too_coarse_for_fp16: list[str] = field(default_factory=list)
    """The nodes that stay FP32, because FP16 measured too inaccurate in them."""
    parts: dict[str, "Summary"] = field(default_factory=dict)
    """For a folder with an encoder and a decoder: the summary of each alone, by its file."""

    @property
    def passed(self) -> bool:
        """Whether its verdict reaches `min_verdict`. True if there were no samples, and so no verdict."""
        return self.comparison is None or self.comparison.passed

    @property
    def shares(self) -> dict[str, float]:
        """The percentage of multiply-adds in each format."""
        return format_shares(self.layers)

    @property
    def int8_share(self) -> float | None:
        """The percentage of multiply-adds that are INT8."""
        return int8_share(self.layers)

    @property
    def rescued_share(self) -> float:
        """The percentage of multiply-adds that refinement left in float to mend a poor result."""
        rescued = [layer for layer in self.layers if layer.float_reason == RESCUED]
        return 100 * total_multiply_adds(rescued) / (total_multiply_adds(self.layers) or 1)

    @property
    def is_far(self) -> bool:
        """Whether the SQNR is under `FAR_DB`, or is NaN."""
        return self.comparison is not None and not self.comparison.sqnr_db >= FAR_DB

    def to_json(self) -> dict[str, Any]:
        return as_document(self) | {
            "int8_share": self.int8_share,
            "rescued_share": self.rescued_share,
            "shares": self.shares,
            "far_from_fp32": self.is_far,
            "passed": self.passed,
        }


def total_multiply_adds(layers: list[LayerSummary]) -> float:
    """The multiply-adds of these layers in one run. It is 0 where they were not counted."""
    return sum(layer.multiply_adds or 0 for layer in layers)


def format_shares(layers: list[LayerSummary]) -> dict[str, float]:
    """The percentage of these layers' multiply-adds in each format. Empty where they were not counted."""
    total = total_multiply_adds(layers)
    if not total:
        return {}
    counts: dict[str, float] = {}
    for layer in layers:
        if layer.format is not None:
            counts[layer.format] = counts.get(layer.format, 0) + (layer.multiply_adds or 0)
    return {name: 100 * count / total for name, count in counts.items()}


def int8_share(layers: list[LayerSummary]) -> float | None:
    """The percentage of these layers' multiply-adds that are INT8, where they were counted."""
    if not total_multiply_adds(layers):
        return None
    return format_shares(layers).get("int8", 0.0)


@dataclass(frozen=True)
class SavedFiles:
    """What saving a quantized model wrote."""

    model: Path
    others: list[Path]
    size: int
    """In bytes, with any file of external data, as is `source_size`."""
    source_size: int
    usage: list[str]
    """How to deploy the model on its target."""
    warnings: list[str]
