"""`onnxq.check`."""

import onnxq.report.terminal  # noqa: F401  (it makes the result print)
from onnxq.checks import findings_of
from onnxq.checks.build import Shapes, build_findings, require_fitting
from onnxq.errors import Error
from onnxq.formats.metadata import read_metadata
from onnxq.graph.load import ModelSource, load
from onnxq.graph.quantizers import count_int8_layers
from onnxq.results.findings import CheckResult
from onnxq.targets import target_named


def check(
    model: ModelSource, target: str | None = None, *, build: bool = False, shapes: Shapes | None = None
) -> CheckResult:
    """Check any Q/DQ model against a target's rules: by default the one that onnxq wrote it for, else `tensorrt`.

    With `build`, TensorRT-RTX also parses and builds it, at `shapes` or at those that calibration saw.
    """
    source = load(model)
    rules = target_named(target or read_metadata(source).get("target", "tensorrt"))
    require_fitting(source, shapes or {})
    if build and not rules.is_tensorrt:
        raise Error(f"--build tries TensorRT, and the target is {rules.name}. Drop --build, or give --target tensorrt")
    failures = build_findings(source, shapes or {}) if build else []
    findings = [*failures, *findings_of(source, rules)]
    return CheckResult(rules.name, findings, *count_int8_layers(source), built=not failures if build else None)
