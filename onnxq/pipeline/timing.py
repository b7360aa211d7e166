"""Timing and tuning a model on this machine: in onnxruntime on its CPU, or as an engine on its GPU."""

from collections.abc import Iterable
from functools import partial

from onnxq.data.batch import Batch
from onnxq.errors import BudgetNotMet, Error
from onnxq.graph.ir import Model
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate
from onnxq.pipeline.finishing import Finisher
from onnxq.pipeline.judging import Judges
from onnxq.results.speed import Speed
from onnxq.runtime.ort_backends import Runtime
from onnxq.search.tuning import LEAST_SPEEDUP, tune
from onnxq.speed.batches import decoding_steps_among, timing_batches
from onnxq.speed.builders import Builder, profile_for
from onnxq.speed.engines import EngineStopwatch
from onnxq.speed.precision_flags import half_baseline
from onnxq.speed.stopwatch import Stopwatch
from onnxq.targets import target_named

_SECONDS = 1.0
_SECONDS_AFTER_TUNING = 3.0


def require_tunable(settings: Settings, builder: Builder | None) -> None:
    """Refuse to tune in a runtime that says nothing about the target."""
    is_for_tensorrt = target_named(settings.target).is_tensorrt
    if is_for_tensorrt and builder is None:
        raise Error(
            f"--tune times onnxruntime's CPU provider, and the target is {settings.target}. Add --target onnxruntime, "
            "or --runtime tensorrt to time engines on this machine's GPU"
        )
    if builder is not None and not is_for_tensorrt:
        raise Error(f"--runtime tensorrt times engines, and the target is {settings.target}. Drop one of the two")


def tuned(candidate: Candidate, finisher: Finisher, judges: Judges | None, builder: Builder | None) -> Candidate:
    """The candidate with the regions in float that measure slower when quantized."""
    assert judges is not None  # the API refuses to tune with no samples
    return tune(candidate, finisher.model_of, partial(_stopwatch, judges=judges, builder=builder))


def measure_speed(
    model: Model, settings: Settings, judges: Judges, is_tuned: bool, builder: Builder | None
) -> Speed | None:
    """A finished model's speed beside its baseline, if this machine can time it. A tuned one must be faster."""
    if builder is None and target_named(settings.target).is_tensorrt:
        return None
    split = judges.split
    baseline = split.fp32
    if builder is not None:
        baseline, _ = half_baseline(split.fp32, _all_batches(judges), split.executor.runtime, builder.version)
    speed = _stopwatch(baseline, judges, builder).speed(model, _SECONDS_AFTER_TUNING if is_tuned else _SECONDS)
    if is_tuned and speed.speedup_low <= LEAST_SPEEDUP:
        name = speed.baseline.upper()
        raise BudgetNotMet(
            f"--tune found nothing that is faster in {settings.format.upper()} on this machine. The best runs at "
            f"{speed.speedup:.2f}x {name}'s speed, very likely {speed.speedup_low:.2f} to {speed.speedup_high:.2f}. "
            f"No model was written: use the model in {name}, or drop --tune for a smaller file"
        )
    return speed


def _stopwatch(baseline: Model, judges: Judges, builder: Builder | None) -> Stopwatch | EngineStopwatch:
    batches = _batches(judges)
    if builder is None:
        return Stopwatch(baseline, batches, _cpu(judges))
    declared = judges.split.all_samples[0].profile.declared
    return EngineStopwatch(baseline, batches, builder, profile_for(baseline, batches, declared))


def _all_batches(judges: Judges) -> Iterable[Batch]:
    samples = judges.split.all_samples[0]
    return samples.batched(samples) if samples.can_repeat else judges.evaluator.batches()


def _batches(judges: Judges) -> list[Batch]:
    samples = judges.split.all_samples[0]
    if samples.can_repeat:
        return timing_batches(samples, judges.split.fp32)
    return decoding_steps_among(judges.evaluator.batches(), judges.split.fp32)


def _cpu(judges: Judges) -> Runtime:
    """The CPU provider, whichever one calibrated."""
    return Runtime(op_libraries=judges.split.executor.runtime.op_libraries)
