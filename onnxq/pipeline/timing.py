"""Timing a model for the onnxruntime target on this machine's CPU."""

from functools import partial
from itertools import islice

from onnxq.data.batch import Batch
from onnxq.data.samples import FEW
from onnxq.errors import BudgetNotMet, Error
from onnxq.graph.ir import Model
from onnxq.options.settings import Settings
from onnxq.passes.candidate import Candidate
from onnxq.pipeline.finishing import Finisher
from onnxq.pipeline.judging import Judges
from onnxq.results.speed import Speed
from onnxq.runtime.ort_backends import Runtime
from onnxq.search.tuning import LEAST_SPEEDUP, tune
from onnxq.speed.batches import timing_batches
from onnxq.speed.stopwatch import Stopwatch
from onnxq.targets import target_named

_SECONDS = 1.0
_SECONDS_AFTER_TUNING = 3.0


def require_tunable(settings: Settings) -> None:
    """Refuse to tune for a target that this machine's CPU says nothing about."""
    if target_named(settings.target).is_tensorrt:
        raise Error(
            f"--tune times onnxruntime's CPU provider, and the target is {settings.target}. Add --target onnxruntime, "
            "or time the engines with `onnxq bench --runtime trtexec`"
        )


def tune_on_cpu(candidate: Candidate, finisher: Finisher, judges: Judges | None) -> Candidate:
    """The candidate with the regions in float that measure slower when quantized."""
    assert judges is not None  # the API refuses to tune with no samples
    return tune(candidate, finisher.model_of, partial(Stopwatch, batches=_batches(judges), runtime=_cpu(judges)))


def measure_speed(model: Model, settings: Settings, judges: Judges, is_tuned: bool) -> Speed | None:
    """A finished model's speed beside its source's, if it is for this CPU. A tuned one must be faster."""
    if target_named(settings.target).is_tensorrt:
        return None
    stopwatch = Stopwatch(judges.split.fp32, _batches(judges), _cpu(judges))
    speed = stopwatch.speed(model, _SECONDS_AFTER_TUNING if is_tuned else _SECONDS)
    if is_tuned and speed.speedup_low <= LEAST_SPEEDUP:
        raise BudgetNotMet(
            f"--tune found nothing that is faster in {settings.format.upper()} on this machine. The best runs at "
            f"{speed.speedup:.2f}x FP32's speed, very likely {speed.speedup_low:.2f} to {speed.speedup_high:.2f}. "
            "No model was written: keep the FP32 model, or drop --tune for a smaller file"
        )
    return speed


def _batches(judges: Judges) -> list[Batch]:
    samples = judges.split.all_samples[0]
    return timing_batches(samples) if samples.can_repeat else list(islice(judges.evaluator.batches(), FEW))


def _cpu(judges: Judges) -> Runtime:
    """The CPU provider, whichever one calibrated."""
    return Runtime(op_libraries=judges.split.executor.runtime.op_libraries)
