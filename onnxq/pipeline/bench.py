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
from onnxq.speed.engines import time_engines
from onnxq.speed.stopwatch import Stopwatch
from onnxq.storage.metadata import read_metadata

_SECONDS = 5.0


def run_bench(
    fp32: Model, quantized: Model, data: Any, runtime: Runtime, *, timed_in: str, min_speedup: float | None
) -> Speed:
    """Time two models in turns. `timed_in` is "onnxruntime" or "trtexec"."""
    fp32_cut = Cut.of(fp32, runtime)
    quantized_cut = Cut.of(quantized, runtime)
    fp32_front = runnable(fp32_cut.front)
    quantized_front = runnable(quantized_cut.front)
    require_same_inputs(fp32_front, quantized_front)

    samples = open_samples(data, fp32_front, runtime, repeated=True)
    batches = timing_batches(samples)

    if timed_in == "trtexec":
        speed = time_engines(fp32_cut, quantized_cut, samples, batches, runtime)
        warnings = speed.warnings
    else:
        speed = _time_sessions(fp32_front, quantized_front, batches, runtime)
        warnings = [*fp32_cut.warnings, *speed.warnings]
    return replace(speed, warnings=[*warnings, *samples.notes], failures=_failures(speed, min_speedup))


def _time_sessions(fp32: Model, quantized: Model, batches: Sequence[Batch], runtime: Runtime) -> Speed:
    speed = Stopwatch(fp32, batches, runtime).speed(quantized, _SECONDS)
    is_for_tensorrt = str(read_metadata(quantized).get("target")).startswith("tensorrt")
    if not is_for_tensorrt or "tensorrt" in runtime.provider.lower():
        return speed
    warning = (
        "this file is for TensorRT, and its time here says nothing about an engine's. "
        "Use --runtime trtexec, or quantize with --target onnxruntime"
    )
    return replace(speed, warnings=[warning])


def _failures(speed: Speed, min_speedup: float | None) -> list[str]:
    if min_speedup is None or speed.speedup_low >= min_speedup:
        return []
    figures = f"the speed-up is {speed.speedup:.2f}x, and may be as low as {speed.speedup_low:.2f}"
    return [f"{figures}, under {min_speedup:g}"]
