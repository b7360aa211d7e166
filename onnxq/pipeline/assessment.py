"""Measuring a finished model: its speed, its accuracy, and whether a plain onnxruntime session agrees."""

from dataclasses import dataclass

from onnxq.evaluation.compare import with_layer_counts
from onnxq.evaluation.plain_session import plain_session_warnings
from onnxq.evaluation.verdict import with_least_verdict
from onnxq.graph.ir import Model
from onnxq.options.settings import Settings
from onnxq.passes.boundary import Cut
from onnxq.pipeline.judging import Judges
from onnxq.pipeline.request import Request
from onnxq.pipeline.timing import measure_speed
from onnxq.results.comparison import Comparison
from onnxq.results.speed import Speed


@dataclass(frozen=True)
class Assessment:
    """What was measured. With no samples, that is only whether the model loads."""

    warnings: list[str]
    comparison: Comparison | None = None
    judged_on: str | None = None
    speed: Speed | None = None


def assess(model: Model, settings: Settings, cut: Cut, judges: Judges | None, request: Request) -> Assessment:
    """Measure the finished front of a cut. A model that misses its budget, or that tuning left slow, is refused."""
    runtime = request.executor.runtime
    if judges is None:
        return Assessment(plain_session_warnings(model, [], runtime))
    speed = None if request.is_part else measure_speed(model, settings, judges, request.tune, request.builder)
    comparison = judges.judge(model, cut.ops)
    comparison = with_least_verdict(with_layer_counts(comparison, model), request.min_verdict, request.gates)
    warnings = plain_session_warnings(model, judges.evaluator.runs, runtime)
    return Assessment(warnings, comparison, judges.evaluator.origin, speed)
