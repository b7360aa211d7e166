"""What a check reports."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxq.graph.ir import Node
from onnxq.results.printed import Printed


@dataclass(frozen=True)
class Finding:
    """One breach of a target's rules, with its fix."""

    severity: str
    """"error" where the target refuses the model or computes it wrongly, "warning" where it only runs slowly."""
    rule: str
    node: str | None
    message: str
    fix: str


@dataclass(frozen=True)
class KernelPlan:
    """The kernels that TensorRT-RTX chose for one generation of GPUs. It says nothing of their time."""

    gpu: str
    total: int
    matrix: dict[str, int]
    """The number of kernels for convolutions and matrix products, by the type that they run in."""
    attention: dict[str, int]
    """The number of kernels for fused attention, by type."""
    layers: dict[str, str | None]
    """The type that each layer runs in, or None for one that the plan does not name."""
    unfused_attention: list[str]
    """The first MatMul of each attention that has no fused kernel."""


@dataclass(frozen=True)
class CheckResult(Printed):
    """What `check` found in a model."""

    target: str
    findings: list[Finding]
    int8_layers: int
    weighted_layers: int
    built: bool | None = None
    """Whether TensorRT-RTX built it, where that was tried."""
    kernels: KernelPlan | None = None
    layer_formats: dict[str, int] = field(default_factory=dict)
    """The weighted layers in each format."""
    hardware: list[str] = field(default_factory=list)
    """The GPUs that those formats need, as sentences."""
    parts: dict[str, "CheckResult"] = field(default_factory=dict)
    """For a folder with several models: the result of each, by its file."""

    @staticmethod
    def of_folder(parts: dict[str, "CheckResult"]) -> "CheckResult":
        results = list(parts.values())
        if len(results) == 1:
            return results[0]
        counts = sum((Counter(result.layer_formats) for result in results), Counter[str]())
        return CheckResult(
            results[0].target,
            findings=[finding for result in results for finding in result.findings],
            int8_layers=counts["int8"],
            weighted_layers=sum(result.weighted_layers for result in results),
            built=None if results[0].built is None else all(result.built for result in results),
            layer_formats=dict(counts),
            hardware=list(dict.fromkeys(line for result in results for line in result.hardware)),
            parts=parts,
        )

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}


def error(rule: str, node: Node | None, message: str, fix: str) -> Finding:
    """A finding that makes the check fail."""
    return Finding("error", rule, None if node is None else node.name, message, fix)


def warning(rule: str, node: Node | None, message: str, fix: str) -> Finding:
    """A finding that only costs speed."""
    return Finding("warning", rule, None if node is None else node.name, message, fix)
