"""The job of `bench`: timing a quantized model beside its baseline."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onnxq.data.batch import Batch
from onnxq.data.samples import Samples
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
from onnxq.targets import TARGETS, target_named

_SECONDS = 5.0


def run_bench(
    fp32: Model, quantized: Model, data: Any, runtime: Runtime, *, timed_in: str, min_speedup: float | None
) -> Speed:
    """Time two models in turns. `timed_in` names one of the timers."""
    fp32_cut = Cut.of(fp32, runtime)
    quantized_cut = Cut.of(quantized, runtime)
    fp32_front = runnable(fp32_cut.front)
    require_same_inputs(fp32_front, quantized_cut.front)

    samples = open_samples(data, fp32_front, runtime, repeated=True)
    batches = timing_batches(samples)

    speed = TIMERS[timed_in](fp32_cut, quantized_cut, samples, batches, runtime)
    return replace(speed, warnings=[*speed.warnings, *samples.notes], failures=_failures(speed, min_speedup))


def _time_sessions(fp32: Cut, quantized: Cut, _: Samples, batches: Sequence[Batch], runtime: Runtime) -> Speed:
    speed = Stopwatch(runnable(fp32.front), batches, runtime).speed(runnable(quantized.front), _SECONDS)
    warnings = list(fp32.warnings)
    target = read_metadata(quantized.front).get("target")
    if target in TARGETS and target_named(target).is_tensorrt and "tensorrt" not in runtime.provider.lower():
        warnings.append(
            "this file is for TensorRT, and its time here says nothing about an engine's. "
            "Use --runtime trtexec, or quantize with --target onnxruntime"
        )
    return replace(speed, warnings=warnings)


TIMERS: dict[str, Callable[[Cut, Cut, Samples, Sequence[Batch], Runtime], Speed]] = {
    "onnxruntime": _time_sessions,
    "trtexec": time_engines,
}
"""By the names in `speed.RUNTIMES`. Each takes both models, all the samples, and the batches to time."""


def _failures(speed: Speed, min_speedup: float | None) -> list[str]:
    if min_speedup is None or speed.speedup_low >= min_speedup:
        return []
    figures = f"the speed-up is {speed.speedup:.2f}x, and may be as low as {speed.speedup_low:.2f}"
    return [f"{figures}, under {min_speedup:g}"]
