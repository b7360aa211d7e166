"""The job of `bench`: timing a quantized model beside its baseline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxq.data.batch import Batch
from onnxq.evaluation.pairing import require_same_inputs
from onnxq.graph.ir import Model
from onnxq.passes.boundary import Cut
from onnxq.passes.prepare import runnable
from onnxq.results.speed import Speed
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from onnxq.speed.batches import timing_batches
from onnxq.speed.builders import Builder
from onnxq.speed.engines import time_engines
from onnxq.speed.stopwatch import Stopwatch
from onnxq.storage.metadata import read_metadata
from onnxq.targets import TARGETS, target_named

SECONDS = 5.0


def run_bench(
    fp32: Model, quantized: Model, data: Any, runtime: Runtime, *, builder: Builder | None, min_speedup: float | None
) -> Speed:
    """Time two models in turns. With a `builder` they are engines, and otherwise sessions."""
    fp32_cut = Cut.of(fp32, runtime)
    quantized_cut = Cut.of(quantized, runtime)
    fp32_front = runnable(fp32_cut.front)
    require_same_inputs(fp32_front, quantized_cut.front)

    samples = open_samples(data, fp32_front, runtime, repeated=True, builds=builder is not None)
    batches = timing_batches(samples, fp32_front)

    if builder is None:
        speed = _time_sessions(fp32_cut, quantized_cut, batches, runtime)
    else:
        speed = time_engines(fp32_cut, quantized_cut, samples, batches, runtime, builder)
    return replace(speed, warnings=[*speed.warnings, *samples.notes], failures=speed_failures(speed, min_speedup))


def _time_sessions(fp32: Cut, quantized: Cut, batches: Sequence[Batch], runtime: Runtime) -> Speed:
    speed = Stopwatch(runnable(fp32.front), batches, runtime).speed(runnable(quantized.front), SECONDS)
    return replace(speed, warnings=[*fp32.warnings, *warnings_on_target(quantized.front, runtime)])


def warnings_on_target(quantized: Model, runtime: Runtime) -> list[str]:
    """A warning if a file for TensorRT is timed in onnxruntime."""
    target = read_metadata(quantized).get("target")
    if target not in TARGETS or not target_named(target).is_tensorrt or "tensorrt" in runtime.provider.lower():
        return []
    return [
        "this file is for TensorRT, and its time here says nothing about an engine's. "
        "Use --runtime tensorrt or trtexec, or quantize with --target onnxruntime"
    ]


def speed_failures(speed: Speed, min_speedup: float | None) -> list[str]:
    """The gate on the speed-up, if it fails."""
    if min_speedup is None or speed.speedup_low >= min_speedup:
        return []
    figures = f"the speed-up is {speed.speedup:.2f}x, and may be as low as {speed.speedup_low:.2f}"
    return [f"{figures}, under {min_speedup:g}"]
